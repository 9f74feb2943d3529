"""What `predict` and `eval` say of features that are lost."""

import pickle
import warnings

import pytest

import rayrec
from rayrec import DriftWarning
from rayrec.cli import main
from rayrec.profiles import time_budget
from tests.profiles.traffic import impressions, nulled, renamed

pytestmark = pytest.mark.filterwarnings("error::rayrec.DriftWarning")
CALLS = {
    "loaded": lambda model, rows, folder: rayrec.load(model).predict(rows),
    "pickled": lambda model, rows, folder: pickle.loads(pickle.dumps(rayrec.load(model))).predict(rows),
    "file": lambda model, rows, folder: rayrec.predict(model, rows, folder / "out.csv"),
    "parts": lambda model, rows, folder: rayrec.predict(model, rows, f"{folder}/parts/"),
    "evaluate": lambda model, rows, folder: rayrec.evaluate(model, rows),
}


def broken(count):
    return nulled("country")(nulled("price")(renamed("item")(impressions(count, 2))))


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_each_lost_feature_is_named(shop, tmp_path, call):
    call(shop, impressions(500, 2), tmp_path)
    with pytest.warns(DriftWarning) as caught:
        call(shop, broken(500), tmp_path)
    assert sorted(str(warning.message).partition(" in ")[0] for warning in caught) == [
        "country is missing",
        "item is unseen",
        "price is missing or zero",
    ]


@pytest.mark.parametrize("command", ["predict", "eval"])
def test_the_commands_say_so_on_standard_error(shop, tmp_path, capsys, command):
    broken(50).to_csv(tmp_path / "rows.csv", index=False)
    options = ["-o", str(tmp_path / "out.csv")] if command == "predict" else []
    with warnings.catch_warnings(action="default"), pytest.raises(SystemExit) as stop:
        main([command, shop, str(tmp_path / "rows.csv"), *options])
    printed = capsys.readouterr()
    assert stop.value.code == 0
    assert "price is missing or zero in 100% of these rows, against 6%" in printed.err
    assert "price" not in printed.out


def test_a_loaded_model_warns_once(shop):
    model = rayrec.load(shop)
    with pytest.warns(DriftWarning):
        model.predict(broken(100))
    model.predict(broken(200))


def test_one_new_user_and_a_partial_loss_are_not_warned_of(shop):
    model, rows = rayrec.load(shop), impressions(500, 2)
    model.predict(rows.assign(user="stranger", age=30, country="de"))
    model.predict(rows.assign(price=rows["price"].where(rows.index % 2 == 0)))
    model.predict([{}])


def test_checks_take_a_hundredth_of_the_time(monkeypatch):
    class Clock:
        now = 1e6
        time = thread_time = classmethod(lambda clock: clock.now)

    monkeypatch.setattr(time_budget, "time", Clock)
    budget, num_checks = time_budget.TimeBudget(), 0
    for _ in range(10_000):
        Clock.now += 0.1
        if not budget.is_spent:
            with budget.spending():
                Clock.now += 0.01
                num_checks += 1
    assert 0.01 * num_checks == pytest.approx(0.5 + 0.01 * (Clock.now - 1e6), abs=0.05)
