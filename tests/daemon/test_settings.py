import re
import signal
import socket

import pytest

from sysmon.daemon.settings import CONFIG_KEYS, SETTING_SPECS, Settings, load_settings
from sysmon.errors import SysmonError
from tests.support.sandbox import ROOT, wait_until

SAMPLE_CONFIG = (ROOT / "service/sysmon.toml").read_text()


def load_config_content(directory, content, flags=(), environ=()):
    (directory / "c.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_settings({"config": "c.toml", **dict(flags)}, dict(environ), str(directory))


def test_flags_override_environment_and_environment_overrides_file(tmp_path):
    environ = {"SYSMON_INTERVAL": "2", "SYSMON_KEEP_PARTS": "2"}
    settings = load_config_content(
        tmp_path, "interval = 3\nkeep_parts = 3\nkeep_days = 3", {"interval": "1"}, environ
    )
    assert (settings.interval, settings.keep_parts, settings.keep_days) == (1, 2, 3)


def test_config_with_bom_and_crlf_is_parsed(tmp_path):
    settings = load_config_content(tmp_path, b'\xef\xbb\xbfinterval = 5\r\non = ["step"]\r\n')
    assert (settings.interval, settings.on) == (5, {"step"})


def test_output_path_expands_host_and_is_relative_to_config(tmp_path):
    assert (
        load_config_content(tmp_path, 'output = "{host}.json"').output
        == f"{tmp_path}/{socket.gethostname()}.json"
    )


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("intervall = 1", "unknown key 'intervall'. Did you mean 'interval'"),
        ("INTERVAL = 1", "Did you mean 'interval'"),
        ("[sysmon]\ninterval = 1", "top level"),
        ("interval = 0.001", "seconds from 0.01"),
        ("interval = nan", "seconds from 0.01"),
        ("interval = true", "seconds from 0.01"),
        ("on = 3", "list of event names"),
        ('rotate_size = "big"', "such as 100MB"),
        ("interval = ", "not valid TOML.*line 1|not valid TOML.*end of document"),
        ("interval = 1".encode("utf-16"), "save it as UTF-8"),
        pytest.param("#" * (2 << 20), "over 1 MiB", id="huge"),
    ],
)
def test_invalid_config_error_states_cause(tmp_path, content, expected_message):
    with pytest.raises(SysmonError, match=expected_message):
        load_config_content(tmp_path, content)


def test_misspelled_event_name_gets_suggestion():
    assert "Did you mean 'epoch_end'" in Settings(on=frozenset({"epoch-end", "mine"})).get_warnings()[0]


def test_sample_config_lists_every_daemon_setting():
    sample_keys = re.findall(r"^#?(\w+) = ", SAMPLE_CONFIG, flags=re.MULTILINE)
    assert sorted(sample_keys) == sorted(key for key in CONFIG_KEYS if not SETTING_SPECS[key].is_run_only)


def test_sample_config_is_valid_and_matches_defaults(tmp_path):
    settings = load_config_content(tmp_path, re.sub(r"^#(\w+ = )", r"\1", SAMPLE_CONFIG, flags=re.MULTILINE))
    defaults = {
        key: getattr(Settings, key) for key in CONFIG_KEYS if getattr(Settings, key) not in (None, ())
    }
    assert {"interval", "on", "rotate_size"} <= set(defaults)
    assert {key: getattr(settings, key) for key in defaults} == defaults


def test_sample_config_lists_settings_that_require_restart():
    [listed_names] = re.findall(r"require a restart: (.*)\.", SAMPLE_CONFIG)
    assert listed_names.split(", ") == [name for name, spec in SETTING_SPECS.items() if spec.requires_restart]


@pytest.mark.parametrize(
    ("arguments", "excluded_modules"),
    [
        (["emit", "--help"], ["sysmon.daemon.settings", "logging"]),
        (["status", "--help"], ["sysmon.daemon.settings", "logging"]),
        (["start", "--help"], ["sysmon.collectors.host.host", "sysmon.store.archiver"]),
    ],
)
def test_light_commands_do_not_import_daemon_modules(sandbox, arguments, excluded_modules):
    script = f"from sysmon.cli import main\nmain({arguments}, standalone_mode=False)\nprint(*sys.modules)"
    imported_modules = sandbox.run_python(script).stdout.splitlines()[-1].split()
    assert f"sysmon.cli.{arguments[0]}" in imported_modules
    assert not set(excluded_modules) & set(imported_modules)


@pytest.fixture
def config_path(sandbox):
    path = sandbox.directory / "sysmon.toml"
    path.write_text("interval = 0\n")
    sandbox.daemon = sandbox.start_daemon("--config", path)
    return path


@pytest.mark.parametrize("is_atomic_save", [False, True])
def test_config_edit_is_reloaded_automatically(sandbox, config_path, is_atomic_save):
    edited_path = config_path.with_name("draft") if is_atomic_save else config_path
    edited_path.write_text("interval = 0.05\n")
    edited_path.rename(config_path)
    assert sandbox.wait_for_interval_snapshot()["type"] == "snapshot"


def test_sighup_reloads_config(sandbox, config_path):
    sandbox.daemon.send_signal(signal.SIGHUP)
    assert wait_until(lambda: "Reloaded" in sandbox.daemon_log)


def test_invalid_config_edit_keeps_old_settings_and_reports_error(sandbox, config_path):
    config_path.write_text("interval = 5\nonn = []\n")
    wait_until(lambda: "keeping the previous settings" in sandbox.daemon_log)
    assert "Did you mean 'on'" in sandbox.daemon_log
    assert "Did you mean 'on'" in sandbox.run_sysmon("status").stdout
    assert sandbox.connect_client().send_request(ask="status")["interval_seconds"] == 0


def test_reloaded_triggers_reach_running_trainer(sandbox, config_path):
    sandbox.start_trainer("""
        with sysmon.Run("r") as run:
            print(run.emit("ready", wait=True))
            while True:
                run.emit("backward_pass")
                time.sleep(0.01)
    """)
    config_path.write_text('interval = 0\non = ["backward_pass"]\noutput = "other.json"\n')
    assert sandbox.wait_for_record(trigger="backward_pass")["run"] == "r"
    assert "new value of `output` takes effect when the daemon is restarted" in sandbox.daemon_log
