"""A generated library, whose readers mostly borrow books of the genre of their club."""

import numpy as np
import pandas as pd

GENRES, USERS, BOOKS, NEW_BOOKS = 8, 320, 160, 16
"""Book b is of the genre b % GENRES, and user u of the club u % GENRES. No one has borrowed the new books."""

USER_FEATURES = {"dense": {"columns": "age", "scale": "minmax", "max": 100}, "fields": {"club": {"ids": "vocabulary"}}}
ITEM_FEATURES = {"fields": {"genre": {"ids": "vocabulary"}, "tags": {"holds": "bag", "separator": "|", "rows": 53}}}


def users(count=USERS):
    numbers = np.arange(count)
    return pd.DataFrame({"user": numbers, "club": [f"c{n % GENRES}" for n in numbers], "age": 20 + numbers % 37})


def books(count=BOOKS + NEW_BOOKS):
    numbers = range(count)
    columns = {"item": "b{n}", "genre": "g{genre}", "tags": "t{five}|t{three}"}
    return pd.DataFrame(
        {
            name: [form.format(n=n, genre=n % GENRES, five=n % 5, three=5 + n % 3) for n in numbers]
            for name, form in columns.items()
        }
    )


def loans(seed=0):
    """Each user's 12 different books, one on each day, in the order of time."""
    random = np.random.default_rng(seed)
    rows = []
    for user in range(USERS):
        odds = np.where(np.arange(BOOKS) % GENRES == user % GENRES, 100, 1) * (1 + np.arange(BOOKS) % 3)
        chosen = random.permutation(random.choice(BOOKS, 12, replace=False, p=odds / odds.sum()))
        rows += [(user, f"b{book}", f"2024-05-{day + 1:02}") for day, book in enumerate(chosen)]
    return pd.DataFrame(rows, columns=["user", "item", "day"]).sort_values("day", kind="stable", ignore_index=True)


def save(frame, path):
    frame.to_csv(path, index=False)
    return str(path)


def plain(folder):
    """The settings of a model without features, which validates on a file of the last three days."""
    rows = loans()
    is_late = rows["day"] > "2024-05-09"
    return {
        "task": "retrieval",
        "data": {
            "train": save(rows[~is_late], folder / "train.csv"),
            "valid": save(rows[is_late], folder / "valid.csv"),
        },
        "model": {"dim": 16},
        "embeddings.optimizer.lr": 0.05,
        "train": {"batch_size": 64, "epochs": 8},
        "eval.each_epoch": False,
        "checkpoint.every_epochs": None,
        "run.tensorboard": False,
    }


def with_features(folder):
    """The same with side tables, a vector for each user, and sampled negatives."""
    settings = plain(folder)
    settings["data"]["joins"] = {
        "readers": {"path": save(users(USERS + GENRES), folder / "users.csv"), "key": "user"},
        "books": {"path": save(books(), folder / "books.csv"), "key": "item"},
    }
    return settings | {
        "features": {"user_features": USER_FEATURES, "item_features": ITEM_FEATURES},
        "model": {"dim": 16, "mlp": [16], "user_ids": True, "negatives": 64},
        "embeddings.dim": 4,
        "optimizer.lr": 0.01,
        "train": {"batch_size": 64, "epochs": 20},
    }
