"""Secrets inside URLs and other values are known as such, and a URL is never taken for a path."""

import time

import pytest

from primus import api
from primus.config.secrets import holds_secret, is_secret, with_secrets_hidden
from primus.errors import Refusal
from primus.hardware.environment import library_variables
from tests.support.command import primus

SECRET = "madeup1111111111111111"
IN_URLS = [
    f"http://127.0.0.1:9/t?token={SECRET}",
    f"https://{SECRET}@127.0.0.1/simple",
    f"git+https://{SECRET}:@127.0.0.1/code.git",
    f"https://__token__:{SECRET}@127.0.0.1/simple",
    *(f"https://me:a{sign}{SECRET}@127.0.0.1/simple" for sign in "/#"),
    *(f"https://127.0.0.1/a?{name}={SECRET}" for name in ("code", "auth_code", "hmac", "rlkey")),
    f"redis://:{SECRET}@127.0.0.1",
    f"https://127.0.0.1/a?v=1&X-Amz-Signature={SECRET}",
    f"https://127.0.0.1/a?sv=2024&sig={SECRET}",
    f"https://127.0.0.1/a?key={SECRET}",
    f"https://127.0.0.1/a#access_token={SECRET}",
    f"https://127.0.0.1/a?next=https%3A%2F%2F127.0.0.1%2F%3Fapi-key%3D{SECRET}",
    f"jdbc:sqlserver://127.0.0.1;password={SECRET}",
    f"https://127.0.0.1/api/webhooks/1/{SECRET}",
    f"https://127.0.0.1/t/{SECRET}/channel",
]
IN_OTHER_VALUES = [
    f"me:{SECRET}@127.0.0.1:3128",
    f"Protocol=https;AccountName=me;AccountKey={SECRET}",
    f'{{"region": "eu", "api_key": "{SECRET}"}}',
    f"x-api-key: {SECRET}",
    f"Authorization=Bearer {SECRET}",
    f"--verbose --token {SECRET}",
]
HARMLESS = [
    "https://127.0.0.1/simple?page=2&sort=name",
    "https://alice@127.0.0.1/code.git",
    "ssh://build42@127.0.0.1/code.git",
    "docker://ubuntu:22.04@sha256:0123456789abcdef",
    "ubuntu:22.04@sha256:0123456789abcdef",
    "https://me:$PASSWORD@127.0.0.1/?token=$(cat file)",
    "https://127.0.0.1/?max_tokens=4096&code=en",
    "https://127.0.0.1:8080/@alice/a@b?code=python",
    "expandable_segments:True,max_split_size_mb:512",
    "=mlx5_0:1,mlx5_1:1",
]


@pytest.mark.parametrize("value", [*IN_URLS, *IN_OTHER_VALUES])
def test_a_variable_with_a_secret_in_its_value_is_refused_and_never_recorded(value):
    assert library_variables({"NCCL_TOPO_URL": value, "NCCL_ALGO": "Ring"}) == {"NCCL_ALGO": "Ring"}
    done = primus(["hw=cpu", f"+env.ANYTHING='{value}'", "--cfg", "job"])
    assert (done.status, "env.ANYTHING looks like a secret" in done.text, SECRET in done.text) == (2, True, False)


@pytest.mark.parametrize("url", IN_URLS)
def test_a_message_keeps_only_the_host_of_a_url_with_a_secret(url):
    shown = with_secrets_hidden(f"403 Forbidden for url: {url} (retrying)")
    assert SECRET not in shown and "://127.0.0.1" in shown and shown.endswith("*** (retrying)")


def test_a_message_hides_the_value_of_a_secret_variable(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    assert with_secrets_hidden(f"Invalid header: {SECRET}.") == "Invalid header: ***."


@pytest.mark.parametrize("value", HARMLESS)
def test_what_holds_no_secret_is_taken_and_shown(value):
    assert not is_secret("ANYTHING", value)
    assert with_secrets_hidden(value) == value


@pytest.mark.parametrize("key", ["model", "checkpoint.init_from", "run.name", "launcher", "+plugins.mine.url", "nodes"])
def test_no_key_takes_or_repeats_a_url_with_a_secret(key):
    done = primus(["hw=cpu", f"{key}='{IN_URLS[1]}'", "--cfg", "job"])
    assert (done.status, SECRET in done.text) == (2, False)


def test_an_options_name_can_mark_a_secret_and_a_prompts_words_cannot():
    with pytest.raises(Refusal, match="api_key seems to hold a secret"):
        api.compose(["hw=cpu", f"+plugins.mine.api_key={SECRET}"])
    api.compose(["hw=cpu", "+data.template_kwargs.eos_token=end", "generate.prompt='My password=swordfish. Why?'"])


@pytest.mark.parametrize("piece", ["a", "a-", "a=", "a:", "http://", "a://?b=c&", "a.", "http://a?b", '"a" '])
def test_looking_for_a_secret_takes_linear_time(piece):
    started = time.process_time()
    holds_secret(piece * (50_000 // len(piece)))
    assert time.process_time() - started < 2  # a search from each place to the end takes ten times that


@pytest.mark.parametrize(
    "line",
    [
        "run.dir=s3://bucket/run hw=mi355x launcher=slurm nodes=4 dry_run=true",
        "-m seed=1,2 hydra.sweep.dir=s3://bucket/sweep",
        "data=text data.path=[books,gs://bucket/code]",
        "data.cache_dir=az://container/cache",
        "checkpoint.init_from=s3://bucket/run",
        "model=s3://bucket/model",
        "data.tokenizer=simplecache::s3://bucket/tokenizer",
        "+env.HF_HOME=s3://bucket/hub",
        "--config-dir s3://bucket/conf",
        "export run --to s3://bucket/model",
        "branch run --to s3://bucket/branch",
        "report run --to s3://bucket/report",
        "resume s3://bucket/run",
        "cache --cache-dir s3://bucket/cache",
    ],
)
def test_object_storage_is_refused_as_such(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = primus(line)
    assert (done.status, "is object storage, which is not supported" in " ".join(done.text.split())) == (2, True)
    assert not list(tmp_path.iterdir())


def test_the_python_api_refuses_object_storage_too(tmp_path):
    with pytest.raises(Refusal, match="s3:// is object storage"):
        api.compose_branch(tmp_path, to="s3://bucket/branch")
