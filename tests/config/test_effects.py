"""The tags that say what each key affects."""

import pytest

from primus.config import keys
from primus.config.schema.effects import LOSS, NOTHING, SAMPLES, STATE, WORK, Effect


def test_every_key_of_the_schema_has_one_tag():
    tags = {key: getattr(kind, "__metadata__", ()) for key, kind in keys.key_types().items()}
    assert [key for key in tags if sum(isinstance(each, Effect) for each in tags[key]) != 1] == []


@pytest.mark.parametrize(
    ("key", "effect"),
    [("launcher.sbatch.comment", NOTHING), ("launcher", NOTHING), ("env.NCCL_ALGO", WORK), ("seed", SAMPLES)],
)
def test_a_name_in_an_open_map_has_the_maps_tag_and_a_group_has_the_tag_of_its_name(key, effect):
    assert keys.effect_of(key) == effect


def test_a_callbacks_settings_affect_nothing_unless_another_plug_in_shares_them(monkeypatch):
    plug_ins = [("callbacks", "watcher"), ("callbacks", "both"), ("objectives", "both")]
    monkeypatch.setattr(keys, "installed", lambda: plug_ins)
    assert [keys.affects(f"plugins.{name}.every", LOSS) for name in ("watcher", "both", "gone")] == [False, True, True]


def test_whatever_a_resume_cannot_change_also_makes_another_run():
    assert set(keys.tagged(SAMPLES, STATE)) < set(keys.tagged(LOSS))
