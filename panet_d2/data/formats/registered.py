"""A dataset in detectron2's ``DatasetCatalog``."""

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode

from ...progress import progress_bar
from ..builder import DatasetBuilder
from ..dataset import Dataset
from .semantic import add_class_maps

__all__ = ["read_registered"]


def read_registered(name: str) -> Dataset:
    try:
        entries = DatasetCatalog.get(name)
    except (OSError, AssertionError, ImportError) as error:
        raise ValueError(f"The registered dataset {name} cannot be loaded: {error}") from error
    metadata = MetadataCatalog.get(name).as_dict()
    builder = DatasetBuilder(name)
    builder.metadata = {
        key: value
        for key, value in metadata.items()
        if key.startswith(("keypoint", "stuff", "ignore"))
    }
    if entries and all("sem_seg_file_name" in e and "annotations" not in e for e in entries):
        if "stuff_classes" not in metadata:
            raise ValueError(f"The registered dataset {name} needs stuff_classes in its metadata")
        # Some sets, ADE20K among them, give two classes one name.
        labels = metadata["stuff_classes"]
        class_by_value: dict[int, int | None] = {
            i: builder.add_class(f"{label} ({i})" if label in labels[:i] else label, i)
            for i, label in enumerate(labels)
        }
        class_by_value[metadata.get("ignore_label", 255)] = None
        maps = [(entry["file_name"], entry["sem_seg_file_name"], None) for entry in entries]
        add_class_maps(builder, maps, class_by_value)
        return builder.finish(semantic=True)
    highest = max((a["category_id"] for e in entries for a in e.get("annotations", ())), default=0)
    own_ids = {i: own for own, i in metadata.get("thing_dataset_id_to_contiguous_id", {}).items()}
    names = metadata.get("thing_classes") or range(highest + 1)
    class_of = [builder.add_class(label, own_ids.get(i, i)) for i, label in enumerate(names)]
    for entry in progress_bar(entries, "images"):
        size = (entry.get("height"), entry.get("width"))
        record = builder.add_image(entry["file_name"], size=size, image_id=entry.get("image_id"))
        record.update({key: value for key, value in entry.items() if key not in record})  # type: ignore[typeddict-item]
        for number, source in enumerate(entry.get("annotations", ()), start=1):
            where = f"{entry['file_name']}, annotation {number}"
            with builder.reading(where):
                if not 0 <= source["category_id"] < len(class_of):
                    raise ValueError(
                        f"category_id {source['category_id']} is outside thing_classes"
                    )
                box = source.get("bbox")
                if box is not None:
                    box = BoxMode.convert(list(box), source["bbox_mode"], BoxMode.XYXY_ABS)
                builder.add_object(
                    record,
                    class_of[source["category_id"]],
                    where,
                    mask=source.get("segmentation"),
                    box=box,
                    crowd=bool(source.get("iscrowd")),
                    keypoints=list(source.get("keypoints", ())),
                )
    return builder.finish()
