# mypy: allow-untyped-defs
"""The Triton source. Triton reads annotations as its own types, so only constants have them.

Sizes that vary are never specialised on, so a check runs the very binary that a job then uses.
"""

import triton
import triton.language as tl

__all__ = ["best_overlaps", "group_norm", "group_norm_sums", "nms", "roi_align"]


@triton.jit
def _neighbours(point, size):
    """The two pixels around a point on one axis, and their weights. Outside, both weights are 0."""
    inside = (point >= -1) & (point <= size)
    point = tl.minimum(tl.maximum(tl.where(inside, point, 0.0), 0.0), size - 1.0)
    low = point.to(tl.int32)
    above = tl.where(inside, point - low, 0.0)
    return low, tl.minimum(low + 1, size - 1), tl.where(inside, 1 - above, 0.0), above


@triton.jit
def _tap(pixel, weight, cell, in_use, BACKWARD: tl.constexpr):
    """Forward, add a pixel into a cell. Backward, add the cell's gradient into the pixel's."""
    if BACKWARD:
        if weight != 0:
            tl.atomic_add(pixel, weight * cell, mask=in_use, sem="relaxed")
    else:
        cell += weight * tl.load(pixel, mask=in_use, other=0.0).to(tl.float32)
    return cell


@triton.jit(do_not_specialize=["level", "images", "height", "width"])
def roi_align(
    pixels, cells, rois, levels, level, images, height, width, scale,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHANNELS: tl.constexpr, LANES: tl.constexpr,
    SAMPLES: tl.constexpr, ALIGNED: tl.constexpr, OWN_LEVEL: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """One program for each cell of (R, ROWS, COLUMNS, C), with the channels across its lanes."""
    place = tl.program_id(0)
    region, row, column = place // (ROWS * COLUMNS), place // COLUMNS % ROWS, place % COLUMNS
    if OWN_LEVEL:  # noqa: SIM102 (The outer test is settled when the kernel is built.)
        if tl.load(levels + region) != level:
            return
    rois += region * 5
    image = tl.minimum(tl.maximum(tl.load(rois).to(tl.int64), 0), images - 1)
    left, top = tl.load(rois + 1) * scale, tl.load(rois + 2) * scale
    across, down = tl.load(rois + 3) * scale - left, tl.load(rois + 4) * scale - top
    if ALIGNED:
        left, top = left - 0.5, top - 0.5
    else:
        across, down = tl.maximum(across, 1.0), tl.maximum(down, 1.0)
    across, down = tl.div_rn(across, COLUMNS * 1.0), tl.div_rn(down, ROWS * 1.0)
    if SAMPLES > 0:
        x_samples, y_samples = SAMPLES, SAMPLES
    else:  # A box that is not finite gets no samples, and not an endless loop.
        x_samples = tl.where((across > 0) & (across < 1e4), tl.ceil(across), 0.0).to(tl.int32)
        y_samples = tl.where((down > 0) & (down < 1e4), tl.ceil(down), 0.0).to(tl.int32)
    share = 1.0 / tl.maximum(x_samples * y_samples, 1)

    channel = tl.arange(0, LANES)
    in_use = channel < CHANNELS
    cells += place.to(tl.int64) * CHANNELS
    if BACKWARD:
        cell = tl.load(cells + channel, mask=in_use, other=0.0).to(tl.float32) * share
    else:
        cell = tl.zeros([LANES], tl.float32)
    i = 0
    while i < y_samples:
        y = top + row * down + (i + 0.5) * down / y_samples
        y0, y1, upper, lower = _neighbours(y, height)
        first = pixels + (image * height + y0) * width * CHANNELS + channel
        second = pixels + (image * height + y1) * width * CHANNELS + channel
        j = 0
        while j < x_samples:
            x = left + column * across + (j + 0.5) * across / x_samples
            x0, x1, near, far = _neighbours(x, width)
            cell = _tap(first + x0 * CHANNELS, upper * near, cell, in_use, BACKWARD)
            cell = _tap(first + x1 * CHANNELS, upper * far, cell, in_use, BACKWARD)
            cell = _tap(second + x0 * CHANNELS, lower * near, cell, in_use, BACKWARD)
            cell = _tap(second + x1 * CHANNELS, lower * far, cell, in_use, BACKWARD)
            j += 1
        i += 1
    if not BACKWARD:
        tl.store(cells + channel, cell * share, mask=in_use)


@triton.jit
def _corners(boxes, index, present):
    box = boxes + index * 4
    x0, y0 = tl.load(box, mask=present, other=0.0), tl.load(box + 1, mask=present, other=0.0)
    x1, y1 = tl.load(box + 2, mask=present, other=0.0), tl.load(box + 3, mask=present, other=0.0)
    return x0, y0, x1, y1


@triton.jit
def _iou(a0, b0, a1, b1, x0, y0, x1, y1):
    """In the order of operations of torchvision and detectron2, so that it rounds as theirs do."""
    across = tl.maximum(tl.minimum(a1, x1) - tl.maximum(a0, x0), 0.0)
    shared = across * tl.maximum(tl.minimum(b1, y1) - tl.maximum(b0, y0), 0.0)
    union = (a1 - a0) * (b1 - b0) + (x1 - x0) * (y1 - y0) - shared
    return tl.div_rn(shared, tl.where(shared > 0, union, 1.0))


@triton.jit
def _suppresses(boxes, labels, rivals, rival_present, index, present, threshold):
    """(rivals, boxes): whether the two have one label and overlap too much."""
    rivals, rival_present = rivals[:, None], rival_present[:, None]
    index, present = index[None, :], present[None, :]
    a0, b0, a1, b1 = _corners(boxes, rivals, rival_present)
    x0, y0, x1, y1 = _corners(boxes, index, present)
    rival_label = tl.load(labels + rivals, mask=rival_present, other=-1)
    same = rival_label == tl.load(labels + index, mask=present, other=-2)
    return (same & (_iou(a0, b0, a1, b1, x0, y0, x1, y1) > threshold)).to(tl.int32)


@triton.jit(do_not_specialize=["count", "limit"])
def nms(boxes, labels, ends, kept, count, limit, threshold, BLOCK: tl.constexpr):
    """One program for each list of ``count`` boxes, best first. A label below 0 marks padding."""
    group = tl.program_id(0).to(tl.int64)
    boxes += group * count * 4
    labels += group * count
    kept += group * limit
    end, lanes = tl.load(ends + group), tl.arange(0, BLOCK)
    first = 0
    total = 0
    while (first < end) & (total < limit):
        index = first + lanes
        present = tl.load(labels + index, mask=index < end, other=-1) >= 0
        alive = present.to(tl.int32)
        done = 0
        while done < total:
            written = done + lanes < total
            rivals = tl.load(kept + done + lanes, mask=written, other=0, volatile=True)
            hit = _suppresses(boxes, labels, rivals, written, index, present, threshold)
            alive *= 1 - tl.max(hit, 0)
            done += BLOCK
        # Within the block, each round settles at least one more box, and usually all of them.
        hit = _suppresses(boxes, labels, index, present, index, present, threshold)
        hit *= (lanes[:, None] < lanes[None, :]).to(tl.int32)
        keep = alive
        changes = 1
        while changes > 0:
            settled = alive * (1 - tl.max(hit * keep[:, None], 0))
            changes = tl.sum((settled != keep).to(tl.int32), 0)
            keep = settled
        place = total + tl.cumsum(keep, 0) - 1
        tl.store(kept + place, index, mask=(keep > 0) & (place < limit))
        tl.debug_barrier()  # The next block reads what other threads have just written.
        total += tl.sum(keep, 0)
        first += BLOCK


@triton.jit(do_not_specialize=["object_count", "count", "image_stride"])
def best_overlaps(
    objects, boxes, peaks, best, owners, favourites, object_count, count, image_stride,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """A first run finds each object's peak IoU. A second then finds the boxes that reach it."""
    image = tl.program_id(1).to(tl.int64)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    present = index < count
    x0, y0, x1, y1 = _corners(boxes + image * image_stride * 4, index, present)
    objects += image * object_count * 4
    peaks += image * object_count
    top = tl.zeros([BLOCK], tl.float32)
    owner = tl.zeros([BLOCK], tl.int32)
    favourite = tl.zeros([BLOCK], tl.int32)
    number = 0
    while number < object_count:
        a0, b0, a1, b1 = _corners(objects, number, number < object_count)
        iou = _iou(a0, b0, a1, b1, x0, y0, x1, y1)
        owner = tl.where(iou > top, number, owner)
        top = tl.where(iou > top, iou, top)
        favourite |= ((iou == tl.load(peaks + number)) & (iou > 0)).to(tl.int32)
        peak = tl.max(iou, 0)
        tl.atomic_max(peaks + number, peak, mask=peak > 0, sem="relaxed")
        number += 1
    tl.store(best + image * count + index, top, mask=present)
    tl.store(owners + image * count + index, owner, mask=present)
    tl.store(favourites + image * count + index, favourite, mask=present)


@triton.jit
def _group_sum(values, weights, channel, in_use, GROUP: tl.constexpr, WEIGHTED: tl.constexpr):
    """For each channel, the sum of the ``values`` of its group."""
    total = tl.zeros(channel.shape, tl.float32)
    for member in tl.static_range(GROUP):
        other = channel // GROUP * GROUP + member
        value = tl.load(values + other, mask=in_use, other=0.0)
        if WEIGHTED:
            value *= tl.load(weights + other, mask=in_use, other=0.0)
        total += value
    return total


@triton.jit
def _norm_of(x, sums, weight, bias, pixels, eps, channel, in_use, CHANNELS, GROUP: tl.constexpr):
    """Each channel's mean, 1 / deviation, weight and bias."""
    pivot = tl.load(x + channel // GROUP * GROUP, mask=in_use, other=0.0).to(tl.float32)
    mean = _group_sum(sums, weight, channel, in_use, GROUP, False) / pixels / GROUP
    square = _group_sum(sums + CHANNELS, weight, channel, in_use, GROUP, False) / pixels / GROUP
    inverse = 1 / tl.sqrt(tl.maximum(square - mean * mean, 0.0) + eps)
    gain = tl.load(weight + channel, mask=in_use, other=0.0)
    return pivot + mean, inverse, gain, tl.load(bias + channel, mask=in_use, other=0.0)


@triton.jit(do_not_specialize=["pixels", "span"])
def group_norm_sums(
    x, grad, sums, weight, bias, output, pixels, span, eps,
    CHANNELS: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
    RELU: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """Two sums for each channel, over one ``span`` of the pixels of one image of (N, P, C).

    Forward, they are of x and x², both measured from the group's first value so that a large mean
    does not swamp the variance. Backward, they are of the gradient, alone and times the normed x.
    """
    image, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    channel = tl.arange(0, LANES)
    in_use = channel < CHANNELS
    x += image * pixels * CHANNELS
    if BACKWARD:
        grad += image * pixels * CHANNELS
        sums += image * 2 * CHANNELS
        mean, inverse, gain, shift = _norm_of(
            x, sums, weight, bias, pixels, eps, channel, in_use, CHANNELS, GROUP
        )
    else:
        mean = tl.load(x + channel // GROUP * GROUP, mask=in_use, other=0.0).to(tl.float32)
    firsts = tl.zeros([BLOCK, LANES], tl.float32)
    seconds = tl.zeros([BLOCK, LANES], tl.float32)
    start, end = part * span, tl.minimum(part * span + span, pixels)
    while start < end:
        pixel = start + tl.arange(0, BLOCK)
        place = pixel.to(tl.int64)[:, None] * CHANNELS + channel[None, :]
        present = (pixel < end)[:, None] & in_use[None, :]
        value = tl.load(x + place, mask=present, other=0.0).to(tl.float32) - mean[None, :]
        if BACKWARD:
            value *= inverse[None, :]
            term = tl.load(grad + place, mask=present, other=0.0).to(tl.float32)
            if RELU:
                term = tl.where(value * gain[None, :] + shift[None, :] > 0, term, 0.0)
        else:
            term = tl.where(present, value, 0.0)
        firsts += term
        seconds += term * value
        start += BLOCK
    output += (image * tl.num_programs(1) + part) * 2 * CHANNELS
    tl.store(output + channel, tl.sum(firsts, 0), mask=in_use)
    tl.store(output + CHANNELS + channel, tl.sum(seconds, 0), mask=in_use)


@triton.jit(do_not_specialize=["pixels", "span"])
def group_norm(
    x, grad, sums, grad_sums, weight, bias, output, pixels, span, eps,
    CHANNELS: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
    RELU: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """From the whole images' sums: the output, or backward, the gradient of ``x``."""
    image, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    channel = tl.arange(0, LANES)
    in_use = channel < CHANNELS
    x += image * pixels * CHANNELS
    output += image * pixels * CHANNELS
    mean, inverse, gain, shift = _norm_of(
        x, sums + image * 2 * CHANNELS, weight, bias, pixels, eps, channel, in_use, CHANNELS, GROUP
    )
    if BACKWARD:
        grad += image * pixels * CHANNELS
        grad_sums += image * 2 * CHANNELS
        level = _group_sum(grad_sums, weight, channel, in_use, GROUP, True) / pixels / GROUP
        slope = _group_sum(grad_sums + CHANNELS, weight, channel, in_use, GROUP, True)
        slope = slope / pixels / GROUP
    start, end = part * span, tl.minimum(part * span + span, pixels)
    while start < end:
        pixel = start + tl.arange(0, BLOCK)
        place = pixel.to(tl.int64)[:, None] * CHANNELS + channel[None, :]
        present = (pixel < end)[:, None] & in_use[None, :]
        value = tl.load(x + place, mask=present, other=0.0).to(tl.float32) - mean[None, :]
        value *= inverse[None, :]
        result = value * gain[None, :] + shift[None, :]
        if BACKWARD:
            term = tl.load(grad + place, mask=present, other=0.0).to(tl.float32)
            if RELU:
                term = tl.where(result > 0, term, 0.0)
            result = term * gain[None, :] - level[None, :] - value * slope[None, :]
            result *= inverse[None, :]
        elif RELU:
            result = tl.where(result < 0, 0.0, result)  # A NaN must stay one.
        tl.store(output + place, result, mask=present)
        start += BLOCK
