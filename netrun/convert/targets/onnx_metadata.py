"""A model's class names and preprocessing, as an ONNX file's metadata."""

import base64
import json
from pathlib import Path
from typing import Any

from netrun.errors import FileError
from netrun.extras import extra
from netrun.formats.files import accessing
from netrun.formats.weights.wire import find_fields
from netrun.net.definition.model_card import ModelCard

CARD = "netrun.card"


def metadata_of(card: ModelCard) -> dict[str, str]:
    """JSON for other programs, and the whole card for netrun."""
    entries: dict[str, Any] = {"classes": card.classes}
    if transform := card.transform:
        mean = None if transform.mean_value else transform.mean_image
        entries["preprocessing"] = {
            "steps": str(transform).replace("the caffemodel", CARD),
            "channels": "grey" if transform.color is False else "RGB" if transform.rgb else "BGR",
            "resize": transform.size or None,
            "crop": (transform.crop,) * 2 if transform.crop else transform.crop_sides or None,
            "mean": transform.mean_value or (0,) if mean is None else mean.mean((1, 2)).tolist(),
            "scale": [transform.scale * each for each in transform.channel_scale or (1,)],
        }
    texts = {key: json.dumps(value) for key, value in entries.items() if value}
    return texts | {CARD: base64.b64encode(card.packed()).decode()} if texts else {}


def read_onnx_card(path: Path) -> ModelCard:
    """The card of a sound ONNX file, which is empty unless netrun wrote the file."""
    onnx, content = extra("onnx"), ""
    with accessing(path), path.open("rb") as file:
        for number, _, size in find_fields(file):
            if number == onnx.ModelProto.METADATA_PROPS_FIELD_NUMBER:
                entry = onnx.StringStringEntryProto.FromString(file.read(size))
                content = entry.value if entry.key == CARD else content
    try:
        return ModelCard.unpacked(base64.b64decode(content), path)
    except ValueError:
        raise FileError(f"{path} is damaged: its {CARD} cannot be read") from None
