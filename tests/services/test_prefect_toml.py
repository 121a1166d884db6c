import tomllib

import pytest

from meshrun.services import prefect_toml

API = "http://127.0.0.1:4200/api"


@pytest.mark.parametrize(
    "own", [None, "[logging]\nlevel = 'DEBUG'  # mine\n", "[api]\nrequest_timeout = 5\n"]
)
def test_the_users_settings_are_kept_and_come_back_unchanged(bare, own):
    file = bare.root / "prefect.toml"
    if own:
        file.write_text(own)
    with prefect_toml.advertise(bare, API):
        assert tomllib.loads(file.read_text())["api"]["url"] == API
        assert all(line in file.read_text() for line in (own or "").splitlines())
        assert prefect_toml.configured_api(bare) is None
    assert (file.read_text() if file.exists() else None) == own


def test_a_server_that_the_user_chose_is_honoured(bare):
    (bare.root / "prefect.toml").write_text(f"[api]\nurl = '{API}'\n")
    assert prefect_toml.configured_api(bare) == API
