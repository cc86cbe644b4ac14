"""Narrow stand-ins for the ImageNet files that the published recipes start from.

The key names are the real files', from the logs in these GitHub issues:

- detectron2's MSRA/R-50.pkl and R-101.pkl: facebookresearch/detectron2 1726 and 2267, and for the
  keys that detectron2 leaves unused, deeplearning-wisc/vos 44.
- Detectron's MSRA/R-50.pkl, with a bias in every convolution: tianzhi0549/FCOS 88.
- FAIR's X-101-32x8d.pkl: KaihuaTang/Scene-Graph-Benchmark.pytorch 100. That log is cut short, so
  the endings of its norms' keys are those of Detectron's other files.
"""

import pickle
import re
from collections import OrderedDict

import timm
import torch
from detectron2 import model_zoo
from detectron2.modeling import build_model

# The settings that these files fit.
NARROW_RESNET = {"MODEL.RESNETS.STEM_OUT_CHANNELS": 64, "MODEL.RESNETS.RES2_OUT_CHANNELS": 32}

_WITH_STATISTICS = {"weight": "gamma", "bias": "beta"} | {
    name: name for name in ("running_mean", "running_var")
}
_FOLDED = {"weight": "s", "bias": "b"}
# The endings of the norms' keys, the convolutions that have a bias, and the classifier's name.
_CAFFE2 = {
    "MSRA": (_WITH_STATISTICS, "conv1", "fc1000"),
    "Detectron": (_FOLDED, ".*", "fc1000"),
    "FAIR": (_FOLDED, "", "pred"),
}


def narrow_resnet(architecture, channels=(8, 16, 32, 64), **arguments):
    """timm's own model, under the keys of its and torchvision's files."""
    model = timm.create_model(architecture, channels=channels, num_classes=4, **arguments)
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.weight.uniform_(0.1, 0.2), layer.bias.normal_(0, 0.1)
                layer.running_mean.normal_(0, 0.1), layer.running_var.uniform_(0.5, 2)
    return model.eval()


def write_caffe2(path, source, model):
    endings, with_bias, classifier = _CAFFE2[source]
    blobs = {f"{classifier}_w": model.fc.weight, f"{classifier}_b": model.fc.bias}
    for name, layer in model.named_modules():
        if not isinstance(layer, torch.nn.Conv2d | torch.nn.BatchNorm2d):
            continue
        blob = "conv1"
        if match := re.fullmatch(r"layer(\d)\.(\d+)\.(?:downsample\.\d|\D+(\d))", name):
            branch = "2" + "abc"[int(match[3]) - 1] if match[3] else "1"
            blob = f"res{int(match[1]) + 1}_{match[2]}_branch{branch}"
        if isinstance(layer, torch.nn.Conv2d):
            blobs[f"{blob}_w"] = layer.weight
            if re.fullmatch(with_bias, blob):
                blobs[f"{blob}_b"] = torch.randn(layer.out_channels)
        else:
            blob = "res_conv1" if blob == "conv1" else blob
            blobs |= {f"{blob}_bn_{end}": getattr(layer, key) for key, end in endings.items()}
    arrays = {key: tensor.detach().numpy() for key, tensor in blobs.items()}
    content = pickle.dumps(arrays if source == "MSRA" else {"blobs": arrays}, protocol=2)
    path.write_bytes(as_numpy_1(content))
    return path


def as_numpy_1(pickled):
    """Protocol 2 names modules in plain lines."""
    return pickled.replace(b"numpy._core.", b"numpy.core.")


def zoo_mask_rcnn(settings):
    """detectron2's model_final_f10217.pkl with other widths and values, and the model it is of.

    The real file has the stock model's keys and the anchors' too: facebookresearch/detectron2 1648.
    """
    cfg = model_zoo.get_config("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_3x.yaml")
    cfg.merge_from_list([*settings, "MODEL.DEVICE", "cpu", "MODEL.WEIGHTS", ""])
    model = build_model(cfg).eval()
    model.backbone.bottom_up.stem.conv1.weight.data /= 1000
    anchors = {k: v for k, v in model.named_buffers() if "cell_anchors" in k}
    arrays = OrderedDict((k, v.numpy()) for k, v in (model.state_dict() | anchors).items())
    content = pickle.dumps({"model": arrays, "__author__": "Detectron2 Model Zoo"}, protocol=2)
    return as_numpy_1(content), model
