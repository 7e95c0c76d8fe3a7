"""Turns a growing bucket of JSON Lines events into one table. Run it each night with the same cache: it computes the
new files, reports the records that it left out, and replaces the table. `load_dataset` sees the old one or the new one.

    export ONCEMAP_CACHE=s3://shop/cache
    python examples/nightly.py s3://shop/events s3://shop/purchases

A line of events/2026-03-01/web.jsonl looks like this:

    {"id": "e1", "time": "2026-03-01T23:30:00-05:00", "amount": 12.5}
"""

import argparse
from datetime import UTC, datetime

from oncemap import load_dataset


def parse(event):
    # A bad value is returned and not raised, since rows that on_error="skip" sets aside are tried again in each run.
    try:
        if not isinstance(event["id"], str):
            raise ValueError("the id is not text")
        if type(event["amount"]) not in (int, float):
            raise ValueError("the amount is not a number")
        time = datetime.fromisoformat(event["time"])
        if time.tzinfo is None:
            raise ValueError("the time has no zone")
        day = time.astimezone(UTC).date().isoformat()
        return {"event": event["id"], "day": day, "cents": round(event["amount"] * 100), "problem": None}
    except (OverflowError, TypeError, ValueError) as error:
        return {"event": str(event["id"]), "day": None, "cents": None, "problem": str(error)}


def is_valid(row):
    return row["problem"] is None


def is_rejected(row):
    return not is_valid(row)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", help="a bucket or a folder, with JSON Lines files at any depth")
    parser.add_argument("output", help="another one, outside the source, for Parquet files by day in UTC")
    options = parser.parse_args()

    events = load_dataset("json", data_files=options.source, split="train", on_error="skip")
    parsed = events.map(parse)
    rejected = parsed.filter(is_rejected)
    purchases = parsed.filter(is_valid).select_columns(["event", "day", "cents"])

    for each in events.errors:
        print(f"Left out {each.place}: {each.error}")
    for row in rejected:
        print(f"Left out event {row['event']}: {row['problem']}")
    if len(purchases) == 0:
        raise SystemExit(f"No event in {options.source} is valid, so {options.output} is left as it was.")

    purchases.write_parquet(options.output, partition_by="day", overwrite=True)
    print(purchases.explain())
    print(f"{options.output} has {len(purchases):,} purchases, with {len(events.errors) + len(rejected):,} left out.")
