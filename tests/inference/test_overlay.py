import cv2
import numpy as np
import pytest

from panet_d2.inference import overlay
from panet_d2.masks.rle import from_bitmap


@pytest.mark.parametrize("width", [300, 4100])
def test_labels_sit_on_their_own_masks_and_never_on_each_other(width, monkeypatch):
    # Solid labels, each of its own brightness, which no tint reaches.
    monkeypatch.setattr(overlay, "_label", lambda text, _: np.full((12, 40), 250 + int(text), "u1"))
    masks = np.zeros((5, 200, width), np.uint8)
    cv2.circle(masks[0], (70, 100), 55, 1, 16)  # A ring: its box's corner and centre are off it.
    masks[1, 20:120, 160:280] = 1
    masks[2, 50:90, 190:250] = 1  # It lies on the middle of the last.
    masks[3, 160:200, 240:300] = masks[4, 160:200, 240:300] = 1  # The same place, at the edge.
    shapes = [
        overlay.Shape(
            {"bbox": cv2.boundingRect(m), "segmentation": from_bitmap(m)}, (9, 9, 9), [str(n)]
        )
        for n, m in enumerate(masks)
    ]
    canvas = overlay.draw_shapes(np.zeros((200, width, 3), np.uint8), shapes)[..., 0]
    centres = []
    for number, mask in enumerate(masks):
        pixels = np.argwhere(canvas == 250 + number)
        centres.append(tuple(pixels.mean(0).round().astype(int)))
        assert len(pixels) == 12 * 40 and mask[centres[-1]]
    assert not masks[2][centres[1]]
