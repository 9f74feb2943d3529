"""python examples/shop_logs.py FOLDER writes the logs of an imaginary shop, for docs/tutorial.md.

Each row of a log is one item that was shown to one user, and items.csv is the catalogue. Users mostly browse their
favourite category. Whether they click depends on the item's appeal and price, and on the user's habits, device and
basket. Fashions change after the first week, so a model ages.
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

CATEGORIES = np.array(["books", "garden", "kitchen", "music", "shoes", "toys"])
ITEMS_A_CATEGORY = 100
ITEMS = len(CATEGORIES) * ITEMS_A_CATEGORY
USERS = 2000
ROWS_A_DAY = 10_000
SECONDS_A_DAY = 86_400
FIRST_DAY = np.datetime64("2026-03-02T00:00:00")

random = np.random.default_rng(0)

user_activity = random.lognormal(0, 0.8, USERS)
user_eagerness = random.normal(0, 0.5, USERS)
user_favourite = random.integers(len(CATEGORIES), size=USERS)
user_country = random.choice(["DE", "FR", "GB", "US"], USERS, p=[0.3, 0.2, 0.2, 0.3])

item_ids = np.array([f"sku-{number}" for number in range(ITEMS)])
item_category = np.arange(ITEMS) // ITEMS_A_CATEGORY
item_price = (np.ceil(random.lognormal(2.6 + 0.2 * item_category, 0.6)) - 0.01).round(2)
early_appeal = random.normal(0, 1, ITEMS)
later_appeal = 0.6 * early_appeal + random.normal(0, 0.8, ITEMS)


def impressions(first_day, days, item_appeal):
    """The columns of a log of `days` days, in order of time."""
    rows = days * ROWS_A_DAY
    seconds = first_day * SECONDS_A_DAY + np.sort(random.integers(days * SECONDS_A_DAY, size=rows))
    user = random.choice(USERS, rows, p=user_activity / user_activity.sum())
    category = np.where(random.random(rows) < 0.8, user_favourite[user], random.integers(len(CATEGORIES), size=rows))
    item = category * ITEMS_A_CATEGORY + random.integers(ITEMS_A_CATEGORY, size=rows)
    device = random.choice(["phone", "desktop", "tablet"], rows, p=[0.6, 0.3, 0.1])
    basket = random.lognormal(3, 0.8, rows).round(2)
    logit = (
        item_appeal[item]
        + user_eagerness[user]
        - 0.5 * np.log(item_price[item])
        + 0.4 * np.log(basket)
        + 0.3 * (device == "desktop")
        - 1.5
    )
    return {
        "timestamp": FIRST_DAY + seconds,
        "request_id": [f"{number:016x}" for number in random.integers(2**63, size=rows)],
        "user_id": [f"u{number}" for number in user],
        "country": user_country[user],
        "device": device,
        "basket": basket,
        "item_id": item_ids[item],
        "click": (random.logistic(logit) > 0).astype(int),
    }


files = {
    "items.csv": {"item_id": item_ids, "category": CATEGORIES[item_category], "price": item_price},
    "week1.csv": impressions(0, 7, early_appeal),
    "week2.csv": impressions(7, 7, later_appeal),
    "today.csv": impressions(14, 1, later_appeal),
}
# The same day after a careless change to the logging: baskets are in cents, and user ids have lost their prefix.
today = files["today.csv"]
files["broken.csv"] = today | {
    "basket": (100 * today["basket"]).round(),
    "user_id": [user.removeprefix("u") for user in today["user_id"]],
}

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
for name, columns in files.items():
    table = pa.table(columns)
    csv.write_csv(table, folder / name, csv.WriteOptions(quoting_style="none", quoting_header="none"))
    print(f"Wrote {len(table):,} rows to {folder / name}")
