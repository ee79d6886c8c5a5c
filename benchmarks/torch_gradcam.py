"""pytorch-grad-cam on the same weights, in batches of 8: python torch_gradcam.py OUT IMAGE..."""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.image import preprocess_image, show_cam_on_image

BATCH = 8
MEAN, DEVIATION = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]

out, *paths = sys.argv[1:]
Path(out).mkdir(parents=True, exist_ok=True)
model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
with GradCAM(model, [model.layer4[-1]]) as cam:
    for start in range(0, len(paths), BATCH):
        photos = [Image.open(path).convert("RGB") for path in paths[start : start + BATCH]]
        small = [np.array(photo.resize((224, 224), Image.Resampling.BICUBIC)) for photo in photos]
        heatmaps = cam(torch.cat([preprocess_image(one, MEAN, DEVIATION) for one in small]), None)
        for number, (photo, heat) in enumerate(zip(photos, heatmaps, strict=True), start):
            large = np.asarray(Image.fromarray(heat).resize(photo.size, Image.Resampling.BILINEAR))
            overlay = show_cam_on_image(np.float32(photo) / 255, large, True, image_weight=0.6)
            Image.fromarray(overlay).save(Path(out, f"{number}.png"))
