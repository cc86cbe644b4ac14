_BASE_: "2_syncbn.yaml"
MODEL:
  BACKBONE:
    NAME: "build_resnet_pafpn_backbone"
