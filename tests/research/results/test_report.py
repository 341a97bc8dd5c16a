import pandas as pd
import pytest

from research.results import plot_draft_lengths, plot_formats, summary


def compared(route, *rows):
    shared = {"experiment": "compare", "model": "m", "weights_origin": "checkpoint", "status": "ok", "route": route}
    data = {"data": "$a_b_c$.txt", "window": 512, "windows": 2, "lengths": "128x1024", "device": "card"}
    names = ("cache", "page_size", "kv_bytes_per_token", "kl", "us_per_call")
    return pd.DataFrame([shared | data | dict(zip(names, row, strict=True)) for row in rows])


ROWS = [
    ("bf16", 16, 2048, 0.0, 100.0),
    ("fp8", 16, 1024, 0.004, 125.0),
    ("bf16", 64, 2048, 0.0, 80.0),
    ("fp8", 64, 1024, 0.004, 40.0),
]


def test_a_smaller_cache_that_is_slower_shows_beside_the_baseline_of_its_own_settings():
    lines = [line.split() for line in summary(compared("hopper", *ROWS)).splitlines()]
    assert ["fp8", "16", "1,024", "0.004000", "125.0", "0.80x"] in lines
    assert ["fp8", "64", "1,024", "0.004000", "40.0", "2.00x"] in lines


def test_times_of_the_reference_route_rank_nothing():
    frame = compared("reference", *ROWS)
    assert "vs bf16" not in summary(frame)
    assert "do not rank formats" in summary(frame)
    assert len(plot_formats(frame).axes) == 2


def test_the_plot_draws_size_loss_and_speed(tmp_path):
    figure = plot_formats(compared("hopper", *ROWS))
    size, loss, speed = ([bar.get_x() + bar.get_width() for bar in ax.patches] for ax in figure.axes)
    assert size == [2, 1, 2, 1]
    assert loss[1::2] == pytest.approx([0.004, 0.004])
    assert speed == [1, 0.8, 1, 2]
    figure.savefig(tmp_path / "plot.png")  # the dollar signs of the file's name are not a formula


def test_random_weights_and_failures_are_pointed_out():
    frame = compared("reference", *ROWS).assign(weights_origin="random", status=["ok", "ok", "ok", "oom"])
    assert "The weights are random" in summary(frame)
    assert "1 more failed" in summary(frame)
    assert "random weights" in plot_formats(frame).get_suptitle()


def test_generated_text_is_shown_whole_with_its_control_characters_escaped():
    frame = compared("reference", *ROWS[:2]).assign(text=["é " * 200, "\x1b[2J\n"])
    assert f'bf16: "{"é " * 200}"' in summary(frame)
    assert 'fp8: "\\u001b[2J\\n"' in summary(frame)


def test_an_answer_without_text_is_shown_as_its_ids():
    frame = compared("reference", *ROWS[:2]).assign(text=["", "hi"], ids=["7 8", "9"])
    assert "bf16: no text; ids 7 8" in summary(frame)
    assert 'fp8: "hi"' in summary(frame)


def test_speculation_is_drawn_against_its_draft_length_and_random_drafters_are_pointed_out():
    shared = compared("hopper", ROWS[0]).iloc[0].to_dict() | {"experiment": "speculation", "us_per_call": None}
    shared |= {"workload": "chat", "task": "all", "plain_tokens_per_s": 100.0, "plain_ms_per_step": 10.0}
    shared |= {"spec": "mtp", "spec_weights_origin": "random", "acceptance": 0.5}
    rates = {5: 150.0, "auto": 190.0, 1: 120.0}
    frame = pd.DataFrame([shared | {"job": str(k), "draft_len": k, "tokens_per_s": rate} for k, rate in rates.items()])
    fixed, auto, plain = plot_draft_lengths(frame).axes[0].lines
    assert fixed.get_xydata().tolist() == [[1, 120], [5, 150]]
    assert (auto.get_ydata()[0], plain.get_ydata()[0]) == (190, 100)
    assert "acceptance and the rates that follow from it mean nothing" in summary(frame)
    assert "mean nothing" not in summary(frame.assign(spec_weights_origin="trained"))
