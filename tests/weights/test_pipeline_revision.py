"""A video pipeline that is named on the Hub is held to one commit."""

import json

from huggingface_hub import hf_hub_download

from primus import api
from primus.families.wan import Wan
from primus.jobs.claim import claim_folder
from primus.weights.source import pretrained_files
from tests.support.hub import COMMIT, serving


def test_a_run_records_the_commit_of_its_weights_and_encoders_and_keeps_to_it(tmp_path, monkeypatch):
    line = ["model=wan2.2_tiny", "hw=cpu", "checkpoint.init_from=acme/wan", "generate.every=1", "generate.prompt=a"]
    wan, model = Wan(), api.compose(line[:2]).config.model
    vae = {"z_dim": model.video.latent_channels, "scale_factor_spatial": model.video.vae_stride}
    files = {"model_index.json": wan.pipeline_options(model), "transformer/config.json": wan.transformer_config(model)}
    files |= {"vae/config.json": vae, "text_encoder/config.json": {"d_model": model.video.text_dim}}
    for name, settings in files.items():
        (file := tmp_path / "hub/acme/wan" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(settings))
    with serving(tmp_path / "hub") as hub:
        hub.take_requests(monkeypatch, tmp_path / "hf")
        folder, lock = claim_folder(api.check(api.compose([*line, f"run.dir={tmp_path}/run"])))
        lock.close()
        hub.move_on("d" * 40)
        hf_hub_download("acme/wan", "model_index.json")  # as another program brings the cache up to date
        stored, new = folder.read_config(), api.check(api.compose(line)).config
    assert (pretrained_files(stored).revision, wan.encoder_files(stored).revision) == (COMMIT, COMMIT)
    assert (pretrained_files(new).revision, wan.encoder_files(new).revision) == ("d" * 40, "d" * 40)
