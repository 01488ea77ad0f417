"""From mp4 files, through the command line, to what the stock pipelines sample.

The training loss looks healthy with a flipped target, an unscaled timestep, unnormalised latents or swapped
experts. Only sampling shows those.
"""

import json
import shutil
import signal

import av
import numpy as np
import pytest
import torch
from diffusers import WanImageToVideoPipeline, WanPipeline, WanTransformer3DModel
from PIL import Image
from safetensors.torch import load_file

from examples.moving_squares import COLOURS, write_clips
from primus.runs.folder import RunFolder
from primus.training.saved_weights import SavedWeights
from primus.weights.export_options import ExportOptions
from primus.worker.checkpoint.export import export_weights
from tests.support.command import losses, metrics, primus, result, snapshot, start, succeed, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
# The clips and the seed are fixed, so only another CPU's rounding needs a margin.
STEPS = {"t2v": 500, "ti2v": 700, "experts": 900}
# The model learns sooner if the words that tell the captions apart are many among the 512 padded tokens, and if
# flow.shift makes most samples so noisy that only the caption tells the clip.
WORDING = " ".join(["{colour} {direction}"] * 5)
MODELS = {
    "t2v": (16, "model=wan2.1_tiny flow.shift=8 wandb.mode=offline generate.every=250"),
    "ti2v": (32, "model=wan2.2_tiny flow.shift=8"),
    "experts": (16, "model=wan2.1_tiny model.video.boundary=0.875 flow.shift=8"),
}


def filling_square(colour, direction, pixels):
    """Draws a square that slides in to cover the frame. A random VAE would hardly tell small squares apart."""
    frames = np.full((5, pixels, pixels, 3), 255 - np.array(COLOURS[colour]), np.uint8)
    for index, frame in enumerate(frames):
        frame[: (index + 3) * pixels // 8] = COLOURS[colour]
    return np.ascontiguousarray(np.rot90(frames, ["down", "right", "up", "left"].index(direction), (1, 2)))


class Trained:
    def __init__(self, root, name):
        self.pixels, self.model = MODELS[name]
        self.clips, self.run, self.export = root / "my clips", root / "run", root / "export"
        self.captions = list(write_clips(self.clips, self.pixels, filling_square, WORDING))
        self.data = f"hw=cpu data=video 'data.path={self.clips}'"
        succeed(f"{self.model} {self.data} train.steps={STEPS[name]} flow.caption_dropout=0 run.dir={self.run}")
        succeed(["export", self.run, "--to", self.export])

    def frames(self, caption):
        colour, direction, *_ = caption.split()
        return decoded(self.clips / f"{colour}-{direction}.mp4")

    @torch.no_grad()
    def latents(self, vae):
        pixels = torch.from_numpy(np.stack([self.frames(each) for each in self.captions])).permute(0, 4, 1, 2, 3)
        mean, std = (torch.tensor(vae.config[key]).view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std"))
        return (vae.encode(pixels / 127.5 - 1).latent_dist.mode() - mean) / std

    def sample(self, pipeline, prompt=None, output_type="latent", **options):
        pipeline.set_progress_bar_config(disable=True)
        options |= {"height": self.pixels, "width": self.pixels, "num_frames": 5, "num_inference_steps": 20}
        generator = torch.Generator().manual_seed(0)
        return pipeline(
            prompt=prompt or self.captions, guidance_scale=1, output_type=output_type, generator=generator, **options
        ).frames


def decoded(path):
    with av.open(str(path)) as file:
        assert (file.streams.video[0].codec_context.name, file.streams.video[0].pix_fmt) == ("h264", "yuv420p")
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    made = {}
    return lambda name: made.get(name) or made.setdefault(name, Trained(tmp_path_factory.mktemp(name), name))


@pytest.mark.parametrize("name", MODELS)
def test_the_stock_pipeline_samples_the_captioned_clip_from_our_export(trained, name):
    run = trained(name)
    pipeline = WanPipeline.from_pretrained(run.export)
    wanted = run.latents(pipeline.vae)
    error = (run.sample(pipeline) - wanted).square().mean().item()
    print(f"latent error {error:.4f}")
    assert error < 0.05
    assert (wanted - wanted.mean(0)).square().mean() > 0.2, "ignoring the caption must not be good enough"


def test_the_stock_image_pipeline_goes_on_from_a_first_frame(trained):
    run = trained("ti2v")
    pipeline = WanImageToVideoPipeline.from_pretrained(run.export)
    wanted = run.latents(pipeline.vae)
    for index in (0, 7):
        caption = run.captions[index]
        sampled = run.sample(pipeline, caption, image=Image.fromarray(run.frames(caption)[0]))
        assert (sampled[0] - wanted[index])[:, 1:].square().mean() < 0.05


def test_training_writes_sample_videos_and_sends_them_to_wandb(trained):
    run = trained("t2v").run
    assert sorted(path.name for path in (run / "videos").iterdir()) == ["step-250", "step-500"]
    assert [decoded(run / name).shape for name in result(run)["videos"]] == [(5, 16, 16, 3)] * 2
    assert len(list(run.glob("wandb/offline-run-*/files/media/**/*.mp4"))) == 4
    assert result(run)["samples_per_second_per_device"] > 0
    assert "seq_len" not in (run / "config.yaml").read_text()


def test_generate_finds_the_model_and_gives_the_stock_pipelines_video_on_any_layout(trained, tmp_path):
    run = trained("ti2v")
    prompts = [WORDING.format(colour="blue", direction="up"), "a café, at night", run.captions[0]]
    (tmp_path / "prompts.txt").write_text("\r\n".join(prompts[1:]), encoding="utf-8-sig")
    Image.fromarray(run.frames(prompts[0])[0]).save(tmp_path / "first.png")
    succeed(
        f"task=generate hw=cpu gpus_per_node=2 checkpoint.init_from={run.run} 'generate.prompt={prompts[0]}' "
        f"generate.prompts={tmp_path}/prompts.txt generate.image={tmp_path}/first.png run.dir={tmp_path}/out"
    )
    videos = result(tmp_path / "out")["videos"]
    assert videos[1] == "videos/001-a-café-at-night.mp4"
    pipeline, image = WanImageToVideoPipeline.from_pretrained(run.export), Image.open(tmp_path / "first.png")
    stock = run.sample(pipeline, prompts[0], "np", image=image)[0] * 255
    # By brightness, since H.264 keeps colour at half the resolution.
    errors = [abs((decoded(tmp_path / "out" / name) - stock) @ (0.299, 0.587, 0.114)).mean() for name in videos]
    assert errors[0] < 5 < min(errors[1:])


def test_wans_original_names_load_back_as_the_same_transformer(trained, tmp_path):
    run = trained("t2v")
    export_weights(RunFolder(run.run), STEPS["t2v"], tmp_path, ExportOptions(original_keys=True))
    file = tmp_path / "diffusion_pytorch_model.safetensors"
    assert b'"blocks.1.cross_attn.o.weight"' in file.read_bytes()
    loaded = WanTransformer3DModel.from_single_file(str(file), config=str(run.export / "transformer"))
    expected = WanTransformer3DModel.from_pretrained(run.export / "transformer")
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_a_bf16_export_keeps_in_float32_what_diffusers_does(trained, tmp_path):
    run = trained("t2v")
    export_weights(RunFolder(run.run), STEPS["t2v"], tmp_path, ExportOptions(dtype="bfloat16"))
    stock = WanTransformer3DModel.from_pretrained(run.export / "transformer", torch_dtype=torch.bfloat16)
    ours = load_file(tmp_path / "transformer/diffusion_pytorch_model.safetensors")
    torch.testing.assert_close(ours, stock.state_dict(), rtol=0, atol=0)
    assert ours["scale_shift_table"].dtype == torch.float32


def test_a_lora_of_two_experts_loads_in_stock_diffusers_in_each_of_its_forms(trained, tmp_path):
    base, run = trained("experts"), tmp_path / "run"
    succeed(
        f"{base.model} {base.data} checkpoint.init_from={base.export} lora.rank=4 lora.alpha=12 train.steps=12 "
        f"optimizer.lr=1e-2 flow.caption_dropout=0 checkpoint.every=10 run.dir={run}"
    )
    undisturbed = losses(run)
    shutil.rmtree(run / "checkpoints" / "step-12")
    (run / "result.json").unlink()
    assert "Resumed from step 10" in succeed(f"resume {run}").stdout and losses(run) == undisturbed
    assert losses(run)[0] < losses(base.run)[0] / 5, "it starts from the trained weights"
    saved = SavedWeights(run / "checkpoints" / "step-12")
    untouched = WanPipeline.from_pretrained(base.export)
    assert all(".lora_" in name for name in saved)
    assert json.loads((run / "checkpoints/step-12/base.json").read_text())["source"] == str(base.export)

    def exported(name, **options):
        (tmp_path / name).mkdir()
        export_weights(RunFolder(run), 12, tmp_path / name, ExportOptions(**options))
        return tmp_path / name

    merged = base.sample(WanPipeline.from_pretrained(exported("merged", merge=True)), base.captions[0])
    assert (merged - base.sample(untouched, base.captions[0])).abs().max() > 0.05
    for folder in (exported("lora"), exported("original", original_keys=True)):
        pipeline = WanPipeline.from_pretrained(base.export)
        pipeline.load_lora_weights(folder, weight_name="high_noise.safetensors", adapter_name="high")
        pipeline.load_lora_weights(
            folder, weight_name="low_noise.safetensors", adapter_name="low", load_into_transformer_2=True
        )
        torch.testing.assert_close(base.sample(pipeline, base.captions[0]), merged, rtol=0, atol=1e-3)


def test_another_pipeline_is_refused_with_the_difference(trained):
    done = primus(f"model=wan2.1_tiny checkpoint.init_from={trained('experts').export}")
    assert done.status == 2
    assert "boundary_ratio is null here and 0.875 there" in done.stderr


def test_preprocessing_names_what_it_leaves_out_and_a_killed_run_then_resumes_bit_identically(trained, tmp_path):
    clips, encoders = shutil.copytree(trained("t2v").clips, tmp_path / "clips"), trained("t2v").export
    (clips / "red-up.mp4").unlink()
    (clips / "red-down.mp4").write_bytes(b"not a video")
    Image.new("RGB", (40, 30), "red").save(clips / "still.png")
    with (clips / "metadata.jsonl").open("a") as manifest:
        print(json.dumps({"file_name": "still.png", "caption": "all red"}), file=manifest)
    line = (
        f"model=wan2.1_tiny model.video.boundary=0.75 model.video.encoders={encoders} hw=cpu data=video "
        f"data.path={clips} data.cache_dir={tmp_path}/cache train.steps=60 train.global_batch_size=4 "
        "eval.every=30 eval.samples=4 checkpoint.every=7"
    )
    refused = primus(f"{line} dry_run=true")
    assert (refused.status, "1 of the 13 clips" in refused.stderr) == (2, True)
    failed = primus(f"{line} data.max_left_out=0.1 task=preprocess run.dir={tmp_path}/few")
    assert (failed.status, "set data.max_left_out=0.16" in failed.stderr) == (1, True)
    line += " data.max_left_out=0.16"
    done = succeed(f"{line} gpus_per_node=2 task=preprocess run.dir={tmp_path}/killed")
    assert "11 of 13 clips are used" in done.stdout
    assert f"1 clip is missing: {clips}/red-up.mp4" in done.stderr
    assert f"1 clip is unreadable: {clips}/red-down.mp4" in done.stderr
    cached = {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").rglob("*.npy")}

    succeed(f"{line} run.dir={tmp_path}/whole")
    killed = start(f"{line} run.dir={tmp_path}/killed")
    wait_until(lambda: len(metrics(tmp_path / "killed")) >= 18, pause=0.005)
    killed.send_signal(signal.SIGKILL)
    killed.wait()
    assert "Resumed from step" in succeed(["resume", tmp_path / "killed"]).stdout
    figures = [
        [(each["loss"], each.get("eval_loss")) for each in metrics(tmp_path / name)] for name in ("killed", "whole")
    ]
    assert figures[0] == figures[1]
    before = snapshot(tmp_path / "killed")
    with (clips / "metadata.jsonl").open("a") as manifest:
        print(json.dumps({"file_name": "still.png", "caption": "once more"}), file=manifest)
    assert "The clips are not those" in primus(["resume", tmp_path / "killed", "train.steps=70"]).stderr
    assert snapshot(tmp_path / "killed") == before
    assert cached == {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").rglob("*.npy")}
    assert "Loading" not in (tmp_path / "whole" / "logs" / "rank0.log").read_text(), "no encoder was loaded"
