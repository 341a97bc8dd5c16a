import pandas as pd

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


def test_figures_that_look_impossible_are_explained():
    frame = compared("hopper", *ROWS[:2])
    assert "can pass 100%" in summary(frame.assign(roofline_fraction=[1.04, None]))
    assert "can pass 100%" not in summary(frame.assign(roofline_fraction=[0.98, None]))
    rounds = frame.assign(job="a", workload="filled", task="all", plain_ms_per_step=9.0, draft_ms=1.0, rest_ms=0.5)
    assert "noise" not in summary(rounds)
    assert "noise" in summary(rounds.assign(draft_ms=[1.0, -0.2]))
    assert "noise" in summary(rounds.assign(rest_ms=[-0.2, None]))


def test_times_of_the_reference_route_rank_nothing():
    frame = compared("reference", *ROWS)
    assert "vs bf16" not in summary(frame)
    assert "do not rank formats" in summary(frame)
    assert len(plot_formats(frame).axes) == 1


def drawn(ax, kind):
    return [line.get_xydata().tolist() for line in ax.lines if line.get_gid() == kind]


def test_the_plot_has_a_front_of_size_and_of_speed_for_each_setting(tmp_path):
    figure = plot_formats(compared("hopper", *ROWS).assign(window=500, state_bytes_per_sequence=2**20))
    size, speed = figure.axes
    assert drawn(size, "front") == [[[1.5, 0.004], [2, 1e-6]]] * 2  # 500 tokens hold the pages of 512
    assert drawn(speed, "front") == [[[1, 1e-6]], [[1, 1e-6], [2, 0.004]]]
    assert drawn(speed, "others") == [[[0.8, 0.004]], []]
    figure.savefig(tmp_path / "plot.png", dpi=20)  # the dollar signs of the file's name are not a formula


def test_the_plot_goes_by_the_bytes_held_and_draws_the_intervals():
    kl = {"tie": 0.25, "twin": 0.25, "worse": 0.5, "windowed": 0.25, "broken": None}
    frame = compared("reference", *((name, 16, 64, loss, None) for name, loss in kl.items()))
    frame = frame.assign(held_bytes=[2**20] * 3 + [2**21, 2**19], kl_low=[None, None, 0.4, None, None])
    [ax] = plot_formats(frame.assign(kl_high=2 * frame["kl_low"])).axes
    assert drawn(ax, "front") == [[[1, 0.25], [1, 0.25]]]
    assert drawn(ax, "others") == [[[1, 0.5], [2, 0.25]]]
    [bars] = (bars for bars in ax.collections if bars.get_gid() == "intervals")
    assert [bar.tolist() for bar in bars.get_segments()] == [[[1, 0.4], [1, 0.8]]]
    places = {name.get_text(): name.xyann for name in ax.texts}
    assert list(places) == ["tie", "twin", "worse", "windowed"]
    assert places["tie"] != places["twin"]


def test_the_plot_of_a_large_sweep_takes_ten_settings_and_names_each_format_once():
    rows = [(f"f{n}", 16 * pages, 64 * n, 1 / n, None) for pages in range(1, 101) for n in range(1, 6)]
    figure = plot_formats(compared("reference", *rows))
    assert len(drawn(figure.axes[0], "front")) == 10
    assert [name.get_text() for name in figure.axes[0].texts] == ["f1", "f2", "f3", "f4", "f5"]
    assert "first 10 of 100 settings" in figure.get_suptitle()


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
