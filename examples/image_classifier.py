"""Image classification: an image file or RGB pixels in, an ImageNet label and its probability out.

jitney.toml names `prepare` and `label` as the hooks of the queue "images". They run on threads,
for one image at a time, while the device runs another batch. From this folder, with Pillow:

    jitney try images @photo.jpg    # in this process
    jitney worker images            # with Redis running
    python image_classifier.py      # submits two images

torch is imported inside the handler, so that the producer runs without it.
"""

import io
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

MODEL = "microsoft/resnet-50"
SIDE = 224
CROP = 0.875  # the share of the shorter side that the model expects to see
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


class Images:
    def __init__(self, device: str) -> None:
        from transformers import AutoModelForImageClassification

        self.device = device
        self.model = AutoModelForImageClassification.from_pretrained(MODEL)
        self.model.to(device).requires_grad_(False)

    def prepare(self, source: bytes | np.ndarray) -> np.ndarray:
        """Crop the central square, resize it and normalise it. An error fails this image alone."""
        from PIL import Image, ImageOps

        if isinstance(source, bytes):
            image = ImageOps.exif_transpose(Image.open(io.BytesIO(source)))
            if image.mode.startswith("I;16"):  # Pillow would make every shade above 255 white.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.has_transparency_data:  # A viewer shows white there. The pixels may be black.
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            image = image.convert("RGB")
        elif source.dtype == np.uint8 and source.shape[2:] == (3,) and source.size:
            image = Image.fromarray(source)
        else:
            raise ValueError("expected an image file's bytes, or a uint8 array of H x W x 3")
        side = min(image.size) * CROP
        left, top = (image.width - side) / 2, (image.height - side) / 2
        square = image.resize((SIDE, SIDE), box=(left, top, left + side, top + side))
        return ((np.asarray(square, np.float32) / 255 - MEAN) / STD).transpose(2, 0, 1)

    def __call__(self, images: list[np.ndarray]) -> "Tensor":
        import torch

        return self.model(torch.from_numpy(np.stack(images)).to(self.device)).logits

    def label(self, logits: "Tensor") -> dict[str, str | float]:
        score, index = logits.softmax(dim=0).max(dim=0)
        return {"label": self.model.config.id2label[index.item()], "score": score.item()}


if __name__ == "__main__":
    from jitney import Queue

    # For a photograph: Path("photo.jpg").read_bytes()
    noise = np.random.default_rng(0).integers(0, 256, (480, 640, 3), dtype=np.uint8)
    stripes = np.zeros((300, 300, 3), dtype=np.uint8)
    stripes[np.arange(300) % 20 < 10] = 255
    with Queue("images") as queue:
        for task in queue.submit_many([noise, stripes]):
            output = task.result(timeout=60)
            print(f"{output['label']} {output['score']:.3f}")
