import numpy as np
import pandas as pd
import pytest

import rayrec
from rayrec.checking.check import check_config
from rayrec.config.loading import load_config
from rayrec.data.config import DataConfig
from rayrec.errors import UserError
from rayrec.inspection.draft import DraftOptions
from rayrec.tasks.session.drafting import draft_config

SESSIONS = [[(start + step) % 60 for step in range(3 + start % 4)] for start in range(0, 7 * 300, 7)]


def log():
    """Sessions in which each item follows the one before, over thirty days, in a shuffled file."""
    rows = [
        (f"s{number}", item, 1_709_251_200_000 + number * 8_640_000 + step * 1000)
        for number, session in enumerate(SESSIONS)
        for step, item in enumerate(session)
    ]
    return pd.DataFrame(rows, columns=["user_session", "productId", "created_at"]).sample(frac=1, random_state=0)


def drafted(path, **features):
    draft = draft_config(DataConfig(train=str(path)), DraftOptions(features=features))
    assert not check_config(load_config(draft.settings)).errors
    return draft


def test_a_log_with_names_of_its_own_trains_as_drafted(tmp_path):
    log().assign(user_id=1).to_csv(tmp_path / "log.csv", index=False)
    settings = drafted(tmp_path / "log.csv", k=5).settings
    events = {"session": "user_session", "item": "productId", "time": "created_at", "min_item_clicks": 5}
    assert (settings["features"]["events"], settings["data"]["valid"]) == (events, "last:1d")
    result = rayrec.train(settings, {"run.dir": str(tmp_path / "run"), "train.epochs": 2}, local=True)
    assert result["metrics"]["hr@5"] > 0.8


def test_a_log_without_a_header_is_named_with_a_warning(tmp_path):
    log().to_csv(tmp_path / "log.csv", index=False, header=False)
    draft = drafted(tmp_path / "log.csv")
    assert draft.settings["data"]["columns"] == ["session", "item", "time"] and "no header" in draft.warnings[0]


@pytest.mark.parametrize("name", ["lines.txt", "table.parquet", "table.csv"])
def test_files_of_sessions(tmp_path, name):
    table = pd.DataFrame({"session_id": range(300), "clicks": SESSIONS})
    (tmp_path / "lines.txt").write_text("\n".join(" ".join(map(str, session)) for session in SESSIONS))
    table.to_parquet(tmp_path / "table.parquet")
    table.to_csv(tmp_path / "table.csv", index=False)
    draft = drafted(tmp_path / name)
    assert draft.summary["sessions"] == f"300 sessions with {sum(map(len, SESSIONS)):,} clicks on 60 items"
    assert draft.settings["data"]["valid"] == "last:10%"


def test_a_small_log_keeps_its_rare_items(tmp_path):
    events = log()
    events.assign(productId=np.arange(len(events)) // 3).to_csv(tmp_path / "log.csv", index=False)
    assert drafted(tmp_path / "log.csv").settings["features"]["events"]["min_item_clicks"] == 2


def test_unclear_columns_are_refused_until_they_are_named(tmp_path):
    log().set_axis(["who", "what", "x"], axis=1).to_csv(path := tmp_path / "log.csv", index=False)
    with pytest.raises(UserError, match=r"the columns are who, what, x. Add --set features.events.session="):
        drafted(path)
    with pytest.raises(UserError, match=r"whether x holds the time.*features.events.time="):
        drafted(path, events={"session": "who", "item": "what"})
    assert "300 sessions" in drafted(path, events={"session": "who", "item": "what", "time": "x"}).text
    assert (
        "order of the file"
        in drafted(path, events={"session": "who", "item": "what", "time": None, "finest_time": False}).text
    )


def test_the_command_drafts_through_the_task(tmp_path):
    log().to_csv(path := tmp_path / "log.csv", index=False)
    assert rayrec.init(path, task="session")["task"] == "session"
    with pytest.raises(UserError, match="takes no --label"):
        rayrec.init(path, "productId", task="session")
