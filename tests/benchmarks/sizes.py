"""Benchmark the receiver's methods on small and large inputs.

Each case generates `(label, function, arguments)` tuples, and `function` is timed on each argument.
"""

import time
import uuid
from collections import Counter

from a2a_receiver import Task, Update

from .interfaces import UNTHROTTLED_SETTINGS, print_store_comparison, time_sequential_calls
from .light_agent import run_light_agent
from .workload import MIB, create_store_factories, maybe_await

SMALL_TEXT, LARGE_TEXT = "A line of text. " * 4, "A line of text. " * (MIB // 16)


async def create_task(receiver, url, *events, **options):
    """Create a task, apply `events` to it, and return its ID."""
    task_id = (await maybe_await(receiver.bind(url, **options))).task_id
    for event in events:
        await maybe_await(receiver.attach(task_id, event))
    return task_id


def build_snapshot(state="completed", text=SMALL_TEXT, **members):
    artifacts = [{"artifactId": "report", "parts": [{"text": text}]}]
    return {"id": "remote", "status": {"state": state}, "artifacts": artifacts} | members


def build_message(text):
    return {"messageId": uuid.uuid4().hex, "role": "ROLE_AGENT", "parts": [{"text": text}]}


async def generate_content_cases(receiver, url):
    for name, text, count in (("64 bytes", SMALL_TEXT, 50), ("1 MiB", LARGE_TEXT, 10)):
        labels = {"size": name}
        task_ids = [await create_task(receiver, url, labels=labels) for _ in range(count)]
        snapshot = build_snapshot(text=text)
        yield (
            f"`attach` a result of {name}",
            lambda task_id, event=snapshot: receiver.attach(task_id, event),
            task_ids,
        )

        async def read_text(task_id):
            assert (await maybe_await(receiver.get(task_id))).text

        yield f"`get` it, and read `text`, {name}", read_text, task_ids
        yield f"`wait` for it, {name}", receiver.wait, task_ids
        yield (
            f"`tasks`, 10 with {name} each",
            lambda labels: receiver.tasks(labels=labels, limit=10),
            [labels] * 20,
        )
        task = await maybe_await(receiver.get(task_ids[0]))
        update = (await maybe_await(receiver.updates(task_ids[0])))[-1]
        for value_type, value in ((Task, task), (Update, update)):
            type_name = value_type.__name__
            yield f"`{type_name}.to_json`, {name}", value_type.to_json, [value] * count
            yield (
                f"`{type_name}.from_json`, {name}",
                value_type.from_json,
                [value.to_json()] * count,
            )
        yield f"`forget` it, {name}", receiver.forget, task_ids


async def generate_history_cases(receiver, url):
    async def read_history(task_id):
        assert (await maybe_await(receiver.get(task_id))).history

    for length in (2, 1000):
        snapshot = build_snapshot(history=[build_message(SMALL_TEXT) for _ in range(length)])
        task_ids = [await create_task(receiver, url) for _ in range(10)]
        yield (
            f"`attach` a history of {length:,}",
            lambda task_id, event=snapshot: receiver.attach(task_id, event),
            task_ids,
        )
        yield f"`get` it, and read `history`, {length:,}", read_history, task_ids


async def generate_watch_cases(receiver, url):
    async def watch_updates(arguments):
        task_id, after, expected_count = arguments
        updates = receiver.watch(task_id, after=after)
        delivered_updates = (
            [update async for update in updates] if hasattr(updates, "asend") else list(updates)
        )
        assert len(delivered_updates) == expected_count

    for length in (10, 1000):
        status_objects = [
            {"state": "working", "message": build_message(SMALL_TEXT)} for _ in range(length - 2)
        ]
        events = [{"taskId": "remote", "status": status} for status in status_objects]
        task_id = await create_task(receiver, url, *events, build_snapshot())
        updates = await maybe_await(receiver.updates(task_id))
        yield f"`watch` {length:,} past updates", watch_updates, [(task_id, None, len(updates))] * 5
        yield (
            f"`watch` after the second-to-last of {length:,}",
            watch_updates,
            [(task_id, updates[-2].id, 1)] * 20,
        )


async def generate_listing_cases(receiver, url):
    task_ids = []
    for task_count in (100, 1000):
        while len(task_ids) < task_count:
            labels = {"team": "north", "customer": str(len(task_ids) // 10)}
            task_ids.append(await create_task(receiver, url, labels=labels))
        for name, filters in {
            "a rare label": {"labels": {"customer": "3"}},
            "a common and a rare label": {"labels": {"team": "north", "customer": "3"}},
            "the last page": {"before": task_ids[10]},
            "`stalled`, with no match": {"stalled": True},
        }.items():
            label = f"`tasks`, 10 of {task_count:,} by {name}"
            yield label, lambda filters: receiver.tasks(**filters, limit=10), [filters] * 20


async def generate_send_cases(receiver, url):
    for name, text, count in (("64 bytes", SMALL_TEXT, 40), ("1 MiB", LARGE_TEXT, 5)):
        task_ids = [uuid.uuid4().hex for _ in range(count)]
        options = {"labels": {"team": "north"}, "deadline": 3600}
        yield (
            f"`send` {name}, with labels and a deadline",
            lambda task_id, text=text, options=options: receiver.send(
                url, ["ask", text], id=task_id, **options
            ),
            task_ids,
        )
        for task_id in task_ids:
            assert (await maybe_await(receiver.get(task_id, refresh=True))).question
        yield (
            f"`reply` {name}",
            lambda task_id, text=text: receiver.reply(task_id, ["hang", text]),
            task_ids,
        )
        yield f"`cancel`, after {name}", receiver.cancel, task_ids


async def time_stream_events(receiver_type, store, url):
    """Return the microseconds per event from the end of a burst until `wait` returns."""
    receiver, durations = receiver_type(store=store), {}
    for count in (30, 900):
        task = await maybe_await(
            receiver.send(url, f"work sleep:0.2 {'chunks ' * (count // 3)} done")
        )
        task = await maybe_await(receiver.wait(task.id, timeout=60))
        elapsed_seconds = time.time() - float(task.message.text)
        sources = Counter(update.source for update in await maybe_await(receiver.updates(task.id)))
        assert sources["stream"] >= count, sources
        durations[f"A stream event, in a burst of {count}"] = elapsed_seconds / count * 1e6
    await maybe_await(receiver.close())
    return durations


def main(
    cases=(
        generate_content_cases,
        generate_history_cases,
        generate_watch_cases,
        generate_listing_cases,
        generate_send_cases,
    ),
):
    async def measure_column(receiver_type, create_store):
        durations = {}
        for case in cases:
            receiver = receiver_type(
                store=create_store(), settings=UNTHROTTLED_SETTINGS, background=False
            )
            async for name, function, items in case(receiver, url):
                durations[name] = await time_sequential_calls(function, items)
            await maybe_await(receiver.close())
        return durations | await time_stream_events(receiver_type, create_store(), url)

    with create_store_factories() as store_factories, run_light_agent(streams=True) as url:
        print_store_comparison("µs per call", store_factories, measure_column)
