"""Writes twelve captioned clips of a coloured square that moves, and trains a small VAE that can show them.

python -m examples.moving_squares FOLDER
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.progress import track

from primus.backends.diffusion.wan.tiny import calibrate, save_encoders, small_vae
from primus.config.convert import from_flat
from primus.config.groups import Catalog
from primus.config.schema.model import Video
from primus.data.video.frames import Frames, write_mp4

COLOURS = {"red": (230, 40, 40), "green": (40, 200, 60), "blue": (50, 90, 240)}
DIRECTIONS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}
FRAMES, FPS = 5, 8


def moving_square(colour: str, direction: str, pixels: int) -> Frames:
    side, stride = 3 * pixels // 8, pixels // 8
    frames = np.full((FRAMES, pixels, pixels, 3), 20, np.uint8)
    for index, frame in enumerate(frames):
        top, left = ((pixels - side) // 2 + way * stride * (index - FRAMES // 2) for way in DIRECTIONS[direction])
        frame[top : top + side, left : left + side] = COLOURS[colour]
    return frames


def write_clips(
    folder: Path,
    pixels: int,
    draw: Callable[[str, str, int], Frames] = moving_square,
    wording: str = "a {colour} square moves {direction}",
) -> dict[str, Frames]:
    """Writes the clips and their captions, and returns each clip's frames by its caption."""
    clips, entries = {}, []
    for colour in COLOURS:
        for direction in DIRECTIONS:
            caption, file = wording.format(colour=colour, direction=direction), f"{colour}-{direction}.mp4"
            clips[caption] = draw(colour, direction, pixels)
            write_mp4(folder / file, clips[caption], FPS)
            entries.append(json.dumps({"video": file, "prompt": caption}) + "\n")
    (folder / "metadata.jsonl").write_text("".join(entries))
    return clips


def train_vae(video: Video, clips: torch.Tensor, steps: int) -> Any:
    torch.manual_seed(0)
    vae = small_vae(video, 16)
    optimizer = torch.optim.AdamW(vae.parameters(), weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps, pct_start=0.1)
    for _ in track(range(steps), "training the VAE"):
        batch = clips[torch.randperm(len(clips))[:4]]
        latents = vae.encode(batch).latent_dist.mode()
        # A little noise makes the decoder forgive the transformer's small errors.
        shown = vae.decode(latents + 0.1 * latents.detach().std() * torch.randn_like(latents)).sample
        optimizer.zero_grad()
        (shown - batch).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(vae.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    calibrate(vae, clips)
    return vae


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=600, help="of the VAE's training")
    flags = parser.parse_args()
    config = from_flat(Catalog().compose({"model": "wan2.2_tiny"}))
    frames = np.stack(list(write_clips(flags.folder / "clips", config.data.height).values()))
    vae = train_vae(config.model.video, torch.from_numpy(frames).permute(0, 4, 1, 2, 3) / 127.5 - 1, flags.steps)
    save_encoders(flags.folder / "encoders", config.model.video, vae)


if __name__ == "__main__":
    main()
