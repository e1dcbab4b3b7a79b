"""What counts as a secret, in configs, in text and in sources. Every secret here is made up."""

import json
import re
from collections import namedtuple
from urllib.parse import quote_plus

import pytest

from rl_tracking import ArgumentError, MLflowRLCallback
from rl_tracking.results import PlainConfig
from rl_tracking.scores import Task
from rl_tracking.utils.secrets import masked, masked_uri, secrets_in

KEY = "xQ9zLm" + "7731madeUp"
HEX = "9f2c41d07be3" + "5a68c1f04e7d92b3a5c8"
SHAPES = [
    "AKIA" + "MADEUP0123456789",
    "AIza" + "SyMadeUp0123456789abcdefghijklmnopq",
    "ghp_" + "madeUp0123456789abcdefghijklmnopqrst",
    "github_pat_" + "11MADEUP0_abcdefghij0123456789klmnop",
    "glpat-" + "madeUp0123456789abcd",
    "hf_" + "mAdEuPabcdefghijklmnopqrstuvwxyzAB",
    "sk-" + "proj-madeUp0123456789abcdefghijklmn",
    "sk_live_" + "madeUp0123456789abcdefgh",
    "xoxb-" + "1234567890-0987654321-madeUpAbCdEf0123",
    "dapi" + HEX,
    "eyJ" + "hbGciOiJub25lIn0.eyJtYWRlIjoidXAifQ.bWFkZVVwU2lnbg",
    "-----BEGIN RSA "
    + "PRIVATE KEY-----\nbWFkZVVwbWFkZVVw\nbWFkZQ==\n-----END RSA PRIVATE KEY-----",
]


@pytest.mark.parametrize("secret", SHAPES)
def test_a_known_shape_is_found_under_any_name(secret):
    assert PlainConfig({"note": f"use {secret} here"}).data == {"note": "use *** here"}
    assert masked(f"ValueError: {secret} was refused") == "ValueError: *** was refused"
    assert secrets_in(f'login("""{secret}""")', "python") == {secret}


@pytest.mark.parametrize(
    "config",
    [
        {"subscription_key": "swordfish"},
        {"Ocp-Apim-Subscription-Key": HEX},
        {"eia_key": KEY},
        {"eia_key": "made-up-eia-key-0001"},
        {"key": HEX},
        {"appid": HEX},
        {"sim_pass": "swordfish"},
        {"api_keys": ["swordfish", KEY]},
        {"api_key": KEY.encode()},
        {"password": 20240607},
        {"passcode": 20240607},
        {"vpn_passcode": KEY},
        {"secret_sauce": KEY},
        {"url": f"https://api.example.com/data?q=Oslo&appid={HEX}"},
        {"url": f"https://store.example.com/a?sv=2024&sig={KEY}%3D"},
        {"hook": f"https://hooks.slack.com/services/T0000/B0000/{KEY}"},
        {"connection": f"Server=db;Uid=me;Pwd={KEY};"},
        {"command": ["sim", "--api-key", "swordfish"]},
        {"login": namedtuple("Login", "user password")("me", "swordfish")},
        {"params": [("api_key", KEY)]},
        {"env": [{"name": "API_KEY", "value": KEY}]},
        {"command": f"sim --api-key {KEY} --fast"},
        {"api_key": KEY, "url": f"https://example.com/{KEY}/prices"},
        {"password": "p@ss w0rd!", "url": f"https://example.com/?p={quote_plus('p@ss w0rd!')}"},
    ],
)
def test_secrets_in_a_config_are_masked_wherever_they_stand(config):
    text = json.dumps(PlainConfig({"env_config": config}).data)
    assert not any(each in text for each in (KEY, HEX, "swordfish", "0001", "20240607", "w0rd"))


def test_harmless_settings_stay_readable():
    config = {
        "sort_key": "price_EUR_2024",
        "eos_token": "</s>",
        "obs_key": "rgb84x84",
        "cache_key": "a1b2c3d4e5",
        "camera_key": "observations/image_0",
        "key": "episode_return_mean",
        "door_key": "PongNoFrameskip-v4",
        "info_keys": ["is_success", "cost"],
        "player_token": "blue",
        "token": "ETH-USD",
        "move_token": "X",
        "max_token": 100_000,
        "auth": "none",
        "secret_map": "level_03_hard",
        "columns": ["password", "username"],
        "secret_word": "elephant",
        "secret_agent": "player_1",
        "secret": 42,
        "door_passcode": 1234,
        "password_attempts": 3,
        "api_key_env": "SIM_API_KEY",
        "private_key_path": "/keys/sim.pem",
        "app_id": "cartpole",
        "commit": HEX,
        "function": "hf_hub_download_with_long_retries",
        "url": "https://example.com:8080/prices?key=price&sort_key=time",
        "model_config": {"aux_pass": "frozen"},
    }
    assert PlainConfig(config).data == config


def test_the_value_of_a_variable_with_a_secrets_name_is_masked_under_any_other(
    monkeypatch, tmp_path
):
    monkeypatch.setenv("SIM_API_KEY", KEY)
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path))
    monkeypatch.setenv("SORT_KEY", "price_2024")
    assert PlainConfig({"eia": KEY}).data == {"eia": "***"}
    assert masked(f"KeyError: {KEY!r} in {tmp_path}") == f"KeyError: '***' in {tmp_path}"
    assert (
        masked("postgres at postgresql://db, by price_2024")
        == "*** at postgresql://db, by price_2024"
    )
    assert masked_uri("postgresql://postgres:x1@db/x") == "postgresql://postgres:***@db/x"


@pytest.mark.parametrize(
    "named", ["account", "Account", "env_config/account", "env_config.account"]
)
def test_more_keys_can_be_named(named):
    config = PlainConfig({"env_config": {"account": 77, "accounts": 3}}, keys=[named])
    assert config.data == {"env_config": {"account": "***", "accounts": 3}}


def test_a_key_can_be_declared_harmless_and_then_counts_for_the_task():
    tasks = [Task.of("a", {"secrets": roles}, keys=["!secrets"]) for roles in ("wolf", "seer")]
    assert tasks[0] != tasks[1] and Task.of("a", {"secrets": "wolf"}).settings == {
        "secrets": '"***"'
    }


@pytest.mark.parametrize(
    "text",
    [
        "api_key: >-\n  KEY\n",
        "password:\n  KEY\n",
        "password: &login KEY\n",
        "api_keys:\n  - KEY\n",
        "credentials:\n  entsoe: KEY\n",
        "api_key: ${oc.env:EIA,KEY}\n",
        "- name: API_KEY\n  value: KEY\n",
        '[api_keys]\nentsoe = "KEY"\n[model]\n',
        '{"secrets": {"db": "KEY"}, ',
        "<password>KEY</password>",
        "curl -u me:KEY https://example.com\n",
        json.dumps({"source": ['api_key = "KEY"']}),
    ],
)
def test_secrets_in_settings_files_are_found_and_their_neighbours_are_not(text):
    text = re.sub(r"\bKEY", KEY, text)
    assert secrets_in(f'{text}commit: "{HEX}"', "file") == {KEY}


@pytest.mark.parametrize("given", [[KEY], [3], {"account": KEY}, [""]])
def test_the_option_refuses_anything_but_names_and_quotes_nothing(given):
    with pytest.raises(ArgumentError, match=r"secrets=\['account'\]") as error:
        MLflowRLCallback(secrets=given)
    assert KEY not in str(error.value)


@pytest.mark.parametrize(
    "line",
    [
        f"Command '['sim', '--api-key', '{KEY}']' returned non-zero exit status 1.",
        f"401 for url: https://example.com/v2/?api_key={KEY}&length=5",
        f"Invalid api key: {KEY}",
        f"headers={{'Authorization': 'Basic {KEY}'}}",
        f"token={KEY} failed, so {KEY} is refused",
    ],
)
def test_secrets_as_errors_quote_them_are_masked(line):
    assert KEY not in masked(line)


@pytest.mark.parametrize(
    "line",
    [
        'password = "hunter2"',
        f'API_TOKEN: str = "{KEY}"',
        f'os.environ["AWS_SECRET_ACCESS_KEY"] = "{KEY}"',
        f'key = os.getenv("SIM_API_KEY", "{KEY}")',
        f'SETTINGS = {{"token": "{KEY}"}}',
        f'# old: client_secret = "{KEY}"',
        f'SECRET_KEY = (\n    "{KEY}"\n)',
        f"EIA_KEY = '{KEY}'",
        f'API_KEYS = ["{KEY}"]',
        f'login = os.getenv("EIA_API_KEY") or "{KEY}"',
        f'parser.add_argument("--api-key", default="{KEY}")',
        f'password = SecretStr("{KEY}")',
        'requests.get(url, auth=("me", "hunter2"))',
        'URL = "postgresql://me:hunter2@db/runs"',
        'DSN = "host=db password=hunter2 port=5432"',
    ],
)
def test_secrets_as_people_write_them_are_found(line):
    for text in (f"import os\n{line}\n", f"\ufeffimport os\r\n{line}\r\n"):
        assert secrets_in(text, "python") in ({KEY}, {"hunter2"})


@pytest.mark.parametrize(
    "line",
    [
        'API_KEY = os.environ["API_KEY"]',
        'API_KEY = "WANDB_API_KEY"',
        'api_key = "<your key>"',
        'start_token = "<s>"; PAD_TOKEN = "[PAD]"; player_token = "X"',
        'secret_word = "elephant"; secret = "banana"; PASS = "skip"',
        'action_key = "move_north_1"; max_tokens = 512',
        'URL = f"postgresql://me:{password}@db/runs?token={token}"',
        'FIELDS = ["password", "username"]',
        'if password == "": getpass("Password: ")',
        'connect("db", password=password, api_key=settings.api_key2)',
        'class Secrets:\n    """Those of an env."""',
        'ADVICE = {"credentials": "Log in first, and then try again."}',
        'key = "actions_sampled_t0_to_H_BxT"  # --wandb-key is optional',
        'SECRET_ALPHABET = "abcdefghijklmnopqrstuvwxyz0123456789"',
        'API_KEY_HEADER = "X-API-Key"',
        "import sklearn  # as in sk-learn-compatible-estimators",
        'if text.startswith("-----BEGIN ' + 'PRIVATE KEY-----"): ...',
        'password = "hunter2"  # pragma: allowlist secret',
    ],
)
def test_what_only_sounds_like_a_secret_stays_in_a_source(line):
    assert secrets_in(f"{line}\n", "python") == set()
