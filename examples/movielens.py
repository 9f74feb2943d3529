"""python examples/movielens.py ratings.csv FOLDER turns MovieLens ratings into clicks with histories, split by time.

Each user's earliest 80% of ratings train, the next 10% validate and the last 10% test. A row's histories hold only
ratings from before its own second.
"""

import csv
import sys
from bisect import bisect_left
from collections import defaultdict
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

source, folder = map(Path, sys.argv[1:])
by_user, parts = defaultdict(list), defaultdict(list)
with source.open() as file:
    for row in csv.DictReader(file):
        by_user[row["userId"]].append((int(row["timestamp"]), int(row["movieId"]), float(row["rating"])))
for user, ratings in by_user.items():
    ratings.sort(key=lambda rating: rating[0])
    for at, (time, movie, rating) in enumerate(ratings):
        end = bisect_left(ratings, time, key=lambda rating: rating[0])
        before = ratings[max(0, end - 50) : end]
        liked = [movie for _, movie, rating in before if rating >= 4]
        disliked = [movie for _, movie, rating in before if rating < 4]
        part = "train" if at < 0.8 * len(ratings) else "valid" if at < 0.9 * len(ratings) else "test"
        parts[part].append({"rating": rating, "user": user, "movie": movie, "liked": liked, "disliked": disliked})
folder.mkdir(parents=True, exist_ok=True)
for part, rows in parts.items():
    pq.write_table(pa.Table.from_pylist(rows), folder / f"{part}.parquet")
