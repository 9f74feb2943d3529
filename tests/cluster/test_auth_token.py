import pytest

from rayrec.cluster.auth_token import provide_token


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    monkeypatch.delenv("RAY_AUTH_TOKEN_PATH", raising=False)
    return tmp_path


def test_a_token_is_made_once_and_for_its_owner_alone(home):
    assert provide_token() == {}
    (file,) = (home / ".ray").iterdir()
    token = file.read_text()
    assert (file.name, file.stat().st_mode & 0o777, len(token)) == ("auth_token", 0o600, 64)
    assert (provide_token(), file.read_text()) == ({}, token)


def test_a_token_from_the_environment_is_left_to_ray(home, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "the user's own")
    assert (provide_token(), list(home.iterdir())) == ({}, [])


def test_a_home_that_cannot_hold_a_token_gets_one_for_each_cluster(home):
    (home / ".ray").touch()
    assert provide_token()["RAY_AUTH_TOKEN"] != provide_token()["RAY_AUTH_TOKEN"]
