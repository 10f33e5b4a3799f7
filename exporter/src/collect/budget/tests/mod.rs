//! The governor, the policy and the scaling together, against calls whose true number is known.

mod simulation;

use std::thread;

use self::simulation::{Function, Machine, Outcome, limits};

const COVERAGE: &str = "pilotlight_coverage_ratio";
const SPENT: &str = "pilotlight_hook_cpu_seconds_total";
const PER_CORE: f64 = 0.05;

/// Each test runs on all of these, which differ in the random lengths of their cycles.
fn machines() -> impl Iterator<Item = Machine> {
    (0..10).map(|seed| Machine::new(&limits(Some(PER_CORE), None), seed))
}

/// A function whose hook would take `cpus` if it were exact.
fn costing(cpus: f64) -> Function {
    Function { rate: cpus * 1e6, ..Function::default() }
}

#[track_caller]
fn assert_exact(outcome: Outcome) {
    assert!((outcome.estimate - outcome.calls).abs() <= 1.0, "{outcome:?}");
}

/// The hook uses most of `limit` and no more, and is estimated to within 1%.
#[track_caller]
fn assert_held_to(limit: f64, outcome: Outcome) {
    assert!((0.7 * limit..=limit).contains(&outcome.cost) && outcome.error() < 0.01, "{outcome:?}");
}

#[test]
fn a_steady_load_is_held_to_the_limit_and_estimated_within_a_hundredth() {
    for (cpus, can_sample) in [(0.07, false), (0.3, false), (0.3, true), (1.0, true)] {
        for mut machine in machines() {
            let hot = machine.probe(Function { can_sample, ..costing(cpus) });
            assert!(machine.run(4.0, [&hot])[0].error() < 0.01);
            assert_held_to(PER_CORE, machine.run(30.0, [&hot])[0]);
        }
    }
}

#[test]
fn a_hook_that_is_slow_to_attach_and_detach_is_held_and_estimated_as_well() {
    for mut machine in machines() {
        let hot = machine.probe(Function { switch_milliseconds: 100, ..costing(0.5) });
        machine.run(5.0, [&hot]);
        assert_held_to(PER_CORE, machine.run(60.0, [&hot])[0]);
    }
}

#[test]
fn a_small_excess_is_met_by_sampling_and_every_call_is_still_counted() {
    for mut machine in machines() {
        let warm = machine.probe(Function { can_sample: true, ..costing(0.054) });
        machine.run(15.0, [&warm]);
        let [outcome] = machine.run(30.0, [&warm]);
        assert_exact(outcome);
        assert!(outcome.cost <= PER_CORE && warm.hook.coverage() < 1.0, "{outcome:?}");
    }
}

#[test]
fn the_reported_cost_is_what_the_calls_cost() {
    for mut machine in machines() {
        let hot = machine.probe(Function { can_sample: true, ..costing(0.5) });
        machine.run(100.0, [&hot]);
        let (reported, truth) = (machine.scrape(SPENT, "0").unwrap(), hot.function.lock().cost);
        // It lags by a cycle and a review.
        assert!((truth - 3.0 * PER_CORE..=truth).contains(&reported), "{reported} against {truth}");
    }
}

#[test]
fn bursts_within_the_grace_are_counted_exactly() {
    for mut machine in machines() {
        let bursty = machine.probe(Function { bursts: Some((80, 2300)), ..costing(1.0) });
        assert_exact(machine.run(60.0, [&bursty])[0]);
        assert!(!bursty.hook.was_limited());
    }
}

#[test]
fn bursts_far_shorter_than_a_cycle_are_held_and_estimated_like_a_steady_load() {
    for mut machine in machines() {
        let bursty = machine.probe(Function { bursts: Some((3, 10)), ..costing(1.0) });
        machine.run(2.0, [&bursty]);
        assert_held_to(PER_CORE, machine.run(120.0, [&bursty])[0]);
    }
}

#[test]
fn a_long_burst_is_misjudged_and_overspends_only_at_its_edges() {
    for mut machine in machines() {
        let bursty = machine.probe(Function { bursts: Some((20_000, 40_000)), ..costing(0.5) });
        let [outcome] = machine.run(400.0, [&bursty]);
        // Each burst runs at full cost up to the first review, and is extrapolated for up to a cycle of 1.5 s.
        assert!(outcome.cost * 40.0 <= 0.5 + 20.0 * PER_CORE && outcome.error() < 1.5 / 20.0, "{outcome:?}");
    }
}

/// A cycle that sees a burst is extrapolated past its end, while one that sees
/// none is cut short; and a burst runs at the setting of the quiet time before it until the next review.
#[test]
fn bursts_about_as_long_as_a_cycle_are_misjudged_by_up_to_a_quarter_and_overspend_by_up_to_a_fifth() {
    for bursts in [(500, 1000), (500, 1500), (2000, 7000)] {
        for mut machine in machines() {
            let bursty = machine.probe(Function { bursts: Some(bursts), ..costing(0.3) });
            let [outcome] = machine.run(600.0, [&bursty]);
            assert!(outcome.error() < 0.25 && outcome.cost < 1.2 * PER_CORE, "{bursts:?}: {outcome:?}");
        }
    }
}

#[test]
fn when_the_load_ends_the_estimate_stops_and_counts_become_exact_again() {
    for mut machine in machines() {
        let hot = machine.probe(costing(0.5));
        machine.run(20.0, [&hot]);
        hot.function.lock().rate = 0.0;
        let [after] = machine.run(8.0, [&hot]);
        assert!(after.estimate <= 1.5 * 0.5e6, "more than a cycle was made up: {after:?}");
        assert_eq!(machine.scrape(COVERAGE, "0"), Some(1.0));

        hot.function.lock().rate = 1000.0;
        assert_exact(machine.run(10.0, [&hot])[0]);
    }
}

#[test]
fn the_time_of_estimates_is_there_for_a_scrape_that_comes_after_them() {
    for mut machine in machines() {
        let hot = machine.probe(costing(0.0));
        let (mut seen, mut truth) = (Vec::new(), 0.0);
        for (rate, seconds) in [(0.0, 5), (0.5e6, 10), (0.0, 15), (0.0, 5)] {
            hot.function.lock().rate = rate;
            for _ in 0..seconds * 10 {
                machine.run(0.1, [&hot]);
                truth += if hot.hook.coverage() < 1.0 { 0.1 } else { 0.0 };
            }
            seen.push(machine.scrape("pilotlight_estimated_seconds_total", "0").unwrap());
        }
        assert!(
            seen[0] == 0.0 && seen[1] > 8.0 && seen[2] == seen[3] && (seen[3] - truth).abs() < 0.2,
            "{seen:?}, {truth}"
        );
        assert_eq!(machine.scrape(COVERAGE, "0"), Some(1.0));
    }
}

#[test]
fn many_hooks_share_each_cpu_and_the_machine_while_a_quiet_one_stays_exact() {
    for mut machine in machines() {
        machine.budget.set_limits(&limits(Some(PER_CORE), Some(0.03)));
        // Half of them are on CPU 0, where their part of the machine's 0.12 would be too much.
        let hooks: [_; 25] = std::array::from_fn(|index| match index {
            0 => machine.probe(costing(0.001)),
            1..=12 => machine.probe(costing(0.06 + index as f64 * 0.01)),
            _ => machine.probe(Function { cpu: 1 + index % 3, can_sample: true, ..costing(0.2) }),
        });
        machine.run(3.0, hooks.each_ref());
        let outcomes = machine.run(30.0, hooks.each_ref());
        let cost = |of: &[Outcome]| of.iter().map(|outcome| outcome.cost).sum::<f64>();
        assert!(
            cost(&outcomes[..=12]) <= PER_CORE && (0.09..=0.12).contains(&cost(&outcomes)),
            "{outcomes:?}"
        );
        assert!(outcomes.iter().all(|outcome| outcome.error() < 0.01), "{outcomes:?}");
        assert_exact(outcomes[0]);
    }
}

#[test]
fn the_cpu_time_of_the_process_is_taken_from_the_hooks() {
    for mut machine in machines() {
        machine.budget.set_limits(&limits(None, Some(0.02)));
        let hot = machine.probe(costing(0.5));
        machine.run(2.0, [&hot]);
        assert_held_to(0.08, machine.run(30.0, [&hot])[0]);
        machine.own_cpu = 0.05;
        machine.run(300.0, [&hot]);
        assert_held_to(0.03, machine.run(30.0, [&hot])[0]);
    }
}

#[test]
fn a_hook_that_cannot_attach_again_stands_still_and_leaves_its_share_until_it_can() {
    for mut machine in machines() {
        let (failing, other) = (machine.probe(costing(0.5)), machine.probe(costing(0.5)));
        machine.run(5.0, [&failing, &other]);
        failing.function.lock().refuses_to_attach = true;
        machine.run(4.0, [&failing, &other]);
        assert_eq!(failing.hook.failure().as_deref(), Some("the module is gone"));

        let spent = machine.scrape(SPENT, "0");
        let [failed, alone] = machine.run(30.0, [&failing, &other]);
        assert_eq!((failed.estimate, failed.cost, failing.hook.cost()), (0.0, 0.0, 0.0));
        assert_eq!((machine.scrape(COVERAGE, "0"), machine.scrape(SPENT, "0")), (Some(0.0), spent));
        assert_held_to(PER_CORE, alone);

        failing.function.lock().refuses_to_attach = false;
        machine.run(8.0, [&failing, &other]);
        assert_eq!(failing.hook.failure(), None);
        machine.run(30.0, [&failing, &other]).into_iter().for_each(|one| assert_held_to(PER_CORE / 2.0, one));
    }
}

#[test]
fn reloaded_limits_apply_within_seconds_and_the_estimate_goes_on() {
    for mut machine in machines() {
        let hot = machine.probe(costing(0.4));
        machine.run(10.0, [&hot]);
        for limit in [0.01, 0.2] {
            machine.budget.set_limits(&limits(Some(limit), None));
            assert!(machine.run(3.0, [&hot])[0].error() < 0.01);
            assert_held_to(limit, machine.run(30.0, [&hot])[0]);
        }
        machine.budget.set_limits(&limits(None, None));
        assert!(machine.run(3.0, [&hot])[0].error() < 0.01);
        assert_exact(machine.run(10.0, [&hot])[0]);
        assert_eq!(machine.scrape(COVERAGE, "0"), Some(1.0));
    }
}

#[test]
fn a_hook_that_is_dropped_in_a_cycle_stays_detached_and_leaves_the_metrics() {
    for mut machine in machines() {
        let hot = machine.probe(costing(0.06));
        machine.run(10.0, [&hot]);
        drop(hot.hook);
        assert_eq!(machine.scrape(COVERAGE, "0"), None);
        let seen = hot.function.lock().seen;
        machine.run(10.0, []);
        assert_eq!(hot.function.lock().seen, seen);
    }
}

#[test]
fn a_scrape_and_a_review_go_on_while_a_hook_is_held_as_in_a_slow_detach() {
    let mut machine = machines().next().unwrap();
    let (stuck, hot) = (machine.probe(costing(0.001)), machine.probe(costing(0.5)));
    stuck.hook.with(|_, _| {
        machine.run(2.0, [&hot]);
        assert_eq!(machine.scrape(COVERAGE, "0"), Some(1.0));
        assert!(machine.scrape(COVERAGE, "1") < Some(0.1));
        thread::scope(|scope| {
            assert_eq!(scope.spawn(|| stuck.hook.try_with(|_, _| ())).join().unwrap(), None)
        });
    });
}

#[test]
fn a_hook_that_was_being_read_at_its_first_review_is_held_all_the_same() {
    for mut machine in machines() {
        let hot = machine.probe(costing(0.5));
        hot.hook.with(|_, _| machine.run(1.5, []));
        machine.run(4.0, [&hot]);
        assert_held_to(PER_CORE, machine.run(30.0, [&hot])[0]);
    }
}

/// Collectors wake on whole seconds, as the governor does.
#[test]
fn a_hook_that_is_being_read_at_every_review_is_held_all_the_same() {
    let mut machine = machines().next().unwrap();
    let warm = machine.probe(Function { can_sample: true, ..costing(0.054) });
    machine.run(0.9, []);
    for _ in 0..15 {
        warm.hook.with(|_, _| machine.run(0.2, []));
        machine.run(0.8, []);
    }
    let [outcome] = machine.run(0.05, [&warm]);
    assert!(outcome.cost <= PER_CORE && warm.hook.coverage() < 1.0, "{outcome:?}");
}
