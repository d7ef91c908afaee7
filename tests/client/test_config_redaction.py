import json
import random
import string
import uuid

import pytest

from sysmon.client.config_redaction import redact_config
from sysmon.client.once_logger import OnceLogger

WEAK_SECRET = "Zebra7"  # It resembles a model name, so only its context identifies it as a secret.


def mask_secrets(config):
    return redact_config(config, OnceLogger())


@pytest.mark.parametrize(
    "key",
    [
        "hub_token",
        "HF_TOKEN_READ",
        "token_gitlab",
        "vaulttoken",
        "comet_key",
        "GEMINI_API_KEYS",
        "rootkey",
        "smtp_pw",
        "gitlab_pat",
        "jwt",
        "creds",
        "sas",
        "oauth",
        "session_id",
        "login",
        "MYSQL_PWD",
        "adminpass",
        "sk",
        "clientSecret",
        "Cookie",
    ],
)
def test_weak_secret_under_sensitive_key_is_masked_at_any_depth(key):
    expected = ["***", {"nested": "***", "count": 3}]
    assert mask_secrets({key: WEAK_SECRET}) == {key: "***"}
    assert mask_secrets({key: [WEAK_SECRET, {"nested": WEAK_SECRET, "count": 3}]}) == {key: expected}


@pytest.mark.parametrize(
    "template",
    [
        "Endpoint=sb://bus;SharedAccessKey={}=;Path=x",
        "Server=db;User Id=me;Pwd={};",
        "dbname=x password={}",
        "sv=2024&sig={}",
        "https://chat.example/services/T1/{}",
        "https://api.example/bot1:{}/send",
        "https://example.org/data?code={}",
        "amqp://me:a@{}@queue/x",
        "amqp://me:99/{}@queue/x",
        "amqp://me:{}?x@queue/x",
        "amqp://{}#x:y@queue/x",
        "me:{}",
        "mysql -p {}",
        "+logger.api_key={}",
        "train.py --hub_token {} --lr 1",
        "token: {}\n",
        "secret = '{}'",
        '{{"auth": {{"user": "{}"}}}}',
        "Bearer {}",
        "Authorization: Basic {}",
        "the password is {}",
    ],
)
def test_weak_secret_inside_text_is_masked_under_any_key(template):
    assert WEAK_SECRET not in json.dumps(mask_secrets({"extra": template.format(WEAK_SECRET)}))


@pytest.mark.parametrize(
    "alphabet",
    [
        "0123456789abcdef",
        string.ascii_lowercase + string.digits,
        string.ascii_uppercase + "234567",
        string.ascii_letters + string.digits,
        string.ascii_letters + string.digits + "+/",
        string.ascii_letters + string.digits + "-_",
    ],
    ids=["hex", "base36", "base32", "base62", "base64", "base64url"],
)
def test_random_tokens_are_masked_as_values_and_as_keys(alphabet):
    generator = random.Random(0)
    for _ in range(200):
        token = "".join(generator.choices(alphabet, k=40))
        identifier = str(uuid.UUID(int=generator.getrandbits(128)))
        assert mask_secrets({"extra": token, token: identifier}) == {"extra": "***", "***1": "***"}


def test_numbers_are_recorded_unless_key_names_password():
    numbers = {"ntoken": 32000, "d_key": 64, "pass_at_k": 10, "two_pass": 1, "eos_token": 50256, "pw": 0.5}
    assert mask_secrets(numbers) == numbers
    assert mask_secrets({"db_password": 123456}) == {"db_password": "***"}


def test_ordinary_settings_are_recorded_unchanged():
    config = {
        "names": ["resnet50", "CIFAR10", "AdamW", "ViT-B/16", "BCEWithLogitsLoss", "bf16-mixed", "实验一"],
        "model": "meta-llama/Llama-3.1-8B-Instruct",
        "paths": ["/data/imagenet/train-{0000..0146}.tar", "s3://bucket/Data/x.parquet", "~/runs/2027-01-01"],
        "values": ["cuda:0", "train[:10%]", "1e-4", "localhost:29500", "a photo of a cat", "", "\n"],
        "overrides": ["+trainer.max_epochs=3", "model.name=vit_b16", "--lr", "0.1"],
        "url": "https://example.org/data/train.tar",
        "git_commit": "9fceb02d0ae598e95dc970b74767f19372d61af8",
        "target_modules": ["query", "key", "value"],
        "tokenizer": "gpt2",
        "author": "Ada",
        "key": "image",
        "cache_key": "v1",
        "monitor_key": "val/top1",
        "class_token": "cls",
        "image_token": "<image>",
        "mask_token": "[MASK]",
        "stop_token": "###",
    }
    assert mask_secrets(config) == config


@pytest.mark.parametrize("prefix", ["", "service_"])
@pytest.mark.parametrize(
    "alphabet",
    [
        string.ascii_lowercase,
        string.ascii_letters,
        string.ascii_lowercase + string.digits,
        string.ascii_uppercase + "234567",
        string.ascii_letters + string.digits + "+/",
        string.ascii_letters + string.digits + "-_",
    ],
    ids=["lowercase", "letters", "base36", "base32", "base64", "base64url"],
)
def test_short_random_token_leak_rate_is_at_most_one_per_thousand(alphabet, prefix):
    generator = random.Random(3)
    tokens = [prefix + "".join(generator.choices(alphabet, k=16 + index % 9)) for index in range(3000)]
    recorded = [token for token in tokens if mask_secrets({"extra": token}) == {"extra": token}]
    assert len(recorded) <= 3, recorded


@pytest.mark.parametrize(
    "name",
    [
        "vit_b16_lr3e-4_bs256_wd0.05_ep300",
        "laion/CLIP-ViT-bigG-14-laion2B-39B-b160k",
        "TheBloke/Mixtral-8x7B-Instruct-v0.1-GPTQ",
        "/scratch/jdoe/ILSVRC2012_img_train",
        "mask_rcnn_R_50_FPN_3x.yaml",
        "NVIDIA-A100-SXM4-80GB",
        "CosineAnnealingWarmRestarts",
    ],
)
def test_long_abbreviated_names_are_recorded_unchanged(name):
    assert mask_secrets({"extra": name, name: 1}) == {"extra": name, name: 1}


def test_oversized_config_summarizes_only_long_collections():
    settings = {"lr": 0.1, "milestones": list(range(500))}
    labels = {"id2label": dict.fromkeys(range(21843), "cat"), "files": ["/data/train/images.tar"] * 15000}
    expected = {"id2label": "<dict of 21843 items>", "files": "<list of 15000 items>"}
    assert mask_secrets(settings | {"model": labels}) == settings | {"model": expected}
