import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sysmon.errors import InvalidEventError
from sysmon.protocol.position import Position
from sysmon.protocol.step_stats import StepStats
from sysmon.schema.event import Event
from sysmon.schema.event_parser import parse_event, parse_step_stats

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["events", "metrics", "count", "mean", "weight", "phases", "x"]), inner
        )
    ),
    max_leaves=8,
)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("epoch_start", "not JSON"),
        ("[1]", "expected a JSON object"),
        ("{}", '"event" is missing'),
        ('{"event": 3}', '"event": expected a string of 1 to 256 characters, got 3'),
        ('{"event": "x", "epoch": "3"}', '"epoch": expected an integer without quotes'),
        ('{"event": "x", "epoch": 1.5}', '"epoch": expected an integer .*, got 1.5'),
        ('{"event": "x", "step": 99999999999999999999}', "below 2\\^53"),
        ('{"event": "x", "samples": -1}', "non-negative integer, got -1"),
        ('{"event": "x", "metrics": {"loss": NaN}}', 'as the strings "NaN"'),
        ('{"event": "x", "metrics": {"loss": "low"}}', '"metrics": expected .loss. to be a number'),
        ('{"event": "x", "time": "noon"}', '"time"'),
        ('{"event": "phase_start"}', 'requires the key "phase"'),
        ('{"event": "interval"}', "another name"),
        ('{"event": "x", "config": ' + '{"a":' * 40 + "1" + "}" * 41, "nested deeper than 32"),
    ],
)
def test_parser_rejects_invalid_line_with_cause(line, cause):
    with pytest.raises(InvalidEventError, match=cause):
        parse_event(line.encode())


def test_parser_error_omits_container_contents_and_truncates_strings():
    with pytest.raises(InvalidEventError, match=r"got a list of length 1$"):
        parse_event(b'{"event": "x", "config": ["secret"]}')
    with pytest.raises(InvalidEventError, match=r"got 'x{1,20}\.\.\.x{1,20}'$"):
        parse_event(json.dumps({"event": "x" * 10_000}).encode())


def test_parser_accepts_carriage_return_nulls_and_unknown_keys():
    assert parse_event(b'{"event": "x", "epoch": 3.0, "phase": null, "new": [1]}\r') == Event("x", epoch=3)


def test_parser_converts_iso_8601_time_to_unix_seconds():
    assert parse_event(b'{"event": "x", "time": "1970-01-01T01:00:01.500+01:00"}').time == 1.5


@given(st.dictionaries(st.sampled_from(Event.__slots__), JSON_VALUES, max_size=3))
def test_parser_returns_event_or_rejects_any_object(message):
    with suppress(InvalidEventError):
        assert isinstance(parse_event(json.dumps({"event": "x", **message}).encode()), Event)


@given(st.lists(st.floats(1e-6, 1e4), min_size=1), st.integers(0, 10**6))
def test_step_stats_round_trip_through_json(seconds, samples):
    step_stats = StepStats(1, "train", samples)
    step_stats.add_step_durations(seconds)
    step_stats.add_metric("loss", 6.0, 4)
    parsed = parse_step_stats(json.loads(json.dumps(step_stats.to_json())))
    assert parsed.to_json() == step_stats.to_json()
    assert sum(parsed.step_histogram.values()) == parsed.step_count == len(seconds)


def apply_events(*events):
    """Return the `(epoch, phases)` during each event, and the position after the last one."""
    position, positions = Position(), []
    for event, epoch, phase in events:
        event_position = position.apply_event(event, epoch, phase, None)
        position = event_position.complete_event(event)
        positions.append((event_position.epoch, event_position.phases))
    return positions, position


def test_phase_end_closes_nested_phases():
    positions, final_position = apply_events(
        ("phase_start", None, "a"), ("phase_start", None, "b"), ("phase_end", None, "a")
    )
    assert (positions[-1], final_position.phases) == ((None, ("a",)), ())


def test_epoch_end_keeps_enclosing_phase():
    _, final_position = apply_events(
        ("phase_start", None, "fit"),
        ("epoch_start", 0, None),
        ("phase_start", None, "a"),
        ("epoch_end", 0, None),
    )
    assert (final_position.epoch, final_position.phases) == (None, ("fit",))


def test_phase_tag_is_replaced_by_next_tag():
    positions, _ = apply_events(
        ("epoch_start", 0, "train"), ("x", None, "validate"), ("epoch_start", 1, None)
    )
    assert positions == [(0, ("train",)), (0, ("validate",)), (1, ())]


BATCH_ITEMS = st.lists(st.sampled_from([None, 0, 3, -1, 0.5, 1e308, "loss", "", [], True]), max_size=6)


@given(st.tuples(st.none(), st.none(), st.just(0), BATCH_ITEMS, BATCH_ITEMS, BATCH_ITEMS) | JSON_VALUES)
def test_parser_returns_step_stats_or_rejects_any_batch(step_batch):
    with suppress(InvalidEventError):
        step_stats = parse_event(json.dumps({"event": "tally", "tally": step_batch}).encode()).tally
        assert step_stats is None or json.dumps(step_stats.to_json(), allow_nan=False)


def test_step_batch_is_aggregated():
    steps, timed_events = [1.5, 2, None, 3.5, 6, None], ["data_wait", 1, 0.25, "data_wait", 0, 0.5]
    step_stats = parse_step_stats(
        [4, "train", 1.0, steps, timed_events, ["loss", 1.0, 2, "loss", 3.0, 6, "none", 1.0, 0]]
    )
    assert (step_stats.epoch, step_stats.samples, step_stats.step_worst_seconds) == (4, 8, 2.0)
    assert (step_stats.events, step_stats.metrics) == (
        {"data_wait": (1, 0.75), "step": (2, 2.5)},
        {"loss": (20.0, 8)},
    )
