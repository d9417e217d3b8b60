from benchmarks.default_model import format_time_ratios, run_timers


def test_format_time_ratios_compares_times_within_each_round():
    timers = {"baseline": iter([1.0, 2.0, 4.0]).__next__, "model": iter([3.0, 2.0, 8.0]).__next__}
    last_row = format_time_ratios(run_timers(timers, round_count=3)).splitlines()[-1]
    assert last_row.replace("|", " ").split() == ["model", "3.00", "2.00", "1.50", "2.50"]
