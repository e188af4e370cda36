"""Image classification: RGB pixels of any size in, an ImageNet label and its probability out.

From this folder, with Redis running:

    jitney worker image_classifier:Images    # serves the queue "images"
    python image_classifier.py               # submits two images

torch is imported inside the handler, so that the producer runs without it.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

MODEL = "microsoft/resnet-50"
SIDE = 224
CROP = 0.875  # the share of the shorter side that the model expects to see


class Images:
    def __init__(self, device: str) -> None:
        import torch
        from transformers import AutoModelForImageClassification

        self.device = device
        self.model = AutoModelForImageClassification.from_pretrained(MODEL)
        self.model.to(device).requires_grad_(False)
        self.mean = torch.tensor([0.485, 0.456, 0.406], device=device).view(3, 1, 1)
        self.std = torch.tensor([0.229, 0.224, 0.225], device=device).view(3, 1, 1)

    def __call__(self, images: list[Any]) -> list[dict[str, str | float] | ValueError]:
        # An exception in an output's place fails that task alone.
        outputs = iter(self.classify([image for image in images if is_rgb(image)]))
        return [
            next(outputs) if is_rgb(image) else ValueError("expected a uint8 array of H x W x 3")
            for image in images
        ]

    def classify(self, images: list[np.ndarray]) -> list[dict[str, str | float]]:
        import torch

        if not images:
            return []
        batch = torch.cat([self.prepare(image) for image in images])
        scores, classes = self.model(batch).logits.softmax(dim=1).max(dim=1)
        return [
            {"label": self.model.config.id2label[index], "score": score}
            for index, score in zip(classes.tolist(), scores.tolist(), strict=True)
        ]

    def prepare(self, image: np.ndarray) -> "Tensor":
        """Crop the central square, resize it and normalise it."""
        import torch
        from torch.nn.functional import interpolate

        height, width, _ = image.shape
        side = round(min(height, width) * CROP)
        top, left = (height - side) // 2, (width - side) // 2
        square = torch.from_numpy(image[top : top + side, left : left + side].copy())
        pixels = square.to(self.device).permute(2, 0, 1)[None] / 255
        pixels = interpolate(pixels, size=SIDE, mode="bicubic", antialias=True).clamp(0, 1)
        return (pixels - self.mean) / self.std


def is_rgb(image: object) -> bool:
    return (
        isinstance(image, np.ndarray)
        and image.dtype == np.uint8
        and image.shape[2:] == (3,)
        and image.size > 0
    )


if __name__ == "__main__":
    from jitney import Queue

    # For a photograph: np.asarray(PIL.Image.open(path).convert("RGB"))
    noise = np.random.default_rng(0).integers(0, 256, (480, 640, 3), dtype=np.uint8)
    stripes = np.zeros((300, 300, 3), dtype=np.uint8)
    stripes[np.arange(300) % 20 < 10] = 255
    with Queue("images") as queue:
        for task in queue.submit_many([noise, stripes]):
            output = task.result(timeout=60)
            print(f"{output['label']} {output['score']:.3f}")
