//! Who gets how much of the budget. Pure functions; costs are in CPUs, so 0.05 is 5% of one.

/// Timing fewer calls than one in this many saves next to nothing more.
const LONGEST_SAMPLE_PERIOD: u32 = 8;
/// A hook that is held back aims at this share of the limits. It absorbs errors in the estimate,
/// and keeps a hook at the edge from stepping in and out.
const AIM: f64 = 0.85;
/// An exact hook may overspend this many CPU seconds, so that a short burst is counted exactly.
const GRACE_SECONDS: f64 = 0.04;
/// The hooks keep this share of `limits.cpu`, however much the process itself uses.
const HOOKS_FLOOR: f64 = 0.25;

/// What all hooks together may cost.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Allowance {
    pub per_core: f64,
    pub total: f64,
}

impl Allowance {
    /// What is left once the process has used `own` of the total.
    pub fn after(self, own: f64) -> Self {
        Self { total: (self.total - own).max(self.total * HOOKS_FLOOR), ..self }
    }
}

/// How a hook runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Setting {
    /// It times one call in this many.
    pub sample_period: u32,
    /// It is attached for this share of the time.
    pub duty: f64,
}

impl Setting {
    pub const EXACT: Self = Self { sample_period: 1, duty: 1.0 };

    /// The share of calls that are observed in full.
    pub fn coverage(self) -> f64 {
        self.duty / f64::from(self.sample_period)
    }

    /// The share of a hook's full cost that remains, if `timing_share` of it goes with the timing.
    pub fn cost(self, timing_share: f64) -> f64 {
        self.duty * (1.0 - timing_share * (1.0 - 1.0 / f64::from(self.sample_period)))
    }

    /// The mildest setting that costs at most `share` of the full cost.
    fn within(share: f64, timing_share: f64) -> Self {
        let mut setting = Self::EXACT;
        while setting.cost(timing_share) > share
            && timing_share > 0.0
            && setting.sample_period < LONGEST_SAMPLE_PERIOD
        {
            setting.sample_period *= 2;
        }
        Self { duty: (share / setting.cost(timing_share)).min(1.0), ..setting }
    }
}

/// One hook, as the policy sees it.
#[derive(Clone, Debug)]
pub struct Demand {
    /// Its cost on each CPU if it were exact.
    pub by_cpu: Vec<f64>,
    /// The share of its cost that an untimed call saves; 0 if it cannot sample.
    pub timing_share: f64,
    pub setting: Setting,
    /// The CPU seconds that it has overspent while exact.
    pub debt: f64,
}

impl Demand {
    /// Its cost on all CPUs if it were exact.
    pub fn total(&self) -> f64 {
        self.by_cpu.iter().sum()
    }
}

/// Updates each hook's setting and debt, `seconds` after the last decision.
pub fn decide(hooks: &mut [Demand], allowance: Allowance, seconds: f64) {
    let permitted = shares(hooks, allowance);
    let aimed = shares(hooks, Allowance { per_core: allowance.per_core * AIM, total: allowance.total * AIM });
    for ((hook, permitted), aimed) in hooks.iter_mut().zip(permitted).zip(aimed) {
        hook.debt =
            if permitted < 1.0 { hook.debt + (1.0 - permitted) * hook.total() * seconds } else { 0.0 };
        if hook.setting != Setting::EXACT || hook.debt > GRACE_SECONDS {
            hook.setting = Setting::within(aimed, hook.timing_share);
            hook.debt = 0.0;
        }
    }
}

/// The share of its demand that each hook may have. On each CPU, and then on the machine, hooks
/// that ask for less than an even part get all of it, and the others divide the rest evenly.
fn shares(hooks: &[Demand], allowance: Allowance) -> Vec<f64> {
    let mut shares = vec![1.0f64; hooks.len()];
    for cpu in 0..hooks.iter().map(|hook| hook.by_cpu.len()).max().unwrap_or(0) {
        let costs: Vec<f64> = hooks.iter().map(|hook| hook.by_cpu.get(cpu).copied().unwrap_or(0.0)).collect();
        let level = even_part(&costs, allowance.per_core);
        shares.iter_mut().zip(costs).for_each(|(share, cost)| *share = share.min(part_below(level, cost)));
    }
    let costs: Vec<f64> = hooks.iter().zip(&shares).map(|(hook, share)| hook.total() * share).collect();
    let level = even_part(&costs, allowance.total);
    shares.iter_mut().zip(costs).for_each(|(share, cost)| *share *= part_below(level, cost));
    shares
}

/// The share of `cost` that fits under `level`. A hook that is yet to be measured costs -0.0, the sum of
/// nothing, which must not be divided by.
fn part_below(level: f64, cost: f64) -> f64 {
    if cost > level { level / cost } else { 1.0 }
}

/// The level at which `costs`, each cut off there, add up to `limit`; infinite if they all fit.
fn even_part(costs: &[f64], mut limit: f64) -> f64 {
    if costs.iter().sum::<f64>() <= limit {
        return f64::INFINITY;
    }
    let mut sorted = costs.to_vec();
    sorted.sort_by(f64::total_cmp);
    for (served, cost) in sorted.iter().enumerate() {
        let level = limit / (sorted.len() - served) as f64;
        if *cost > level {
            return level;
        }
        limit -= cost;
    }
    f64::INFINITY
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    /// The default limits on 64 CPUs.
    const LIMITS: Allowance = Allowance { per_core: 0.05, total: 0.64 };

    fn hook(by_cpu: &[f64]) -> Demand {
        Demand { by_cpu: by_cpu.to_vec(), timing_share: 0.25, setting: Setting::EXACT, debt: 0.0 }
    }

    fn settled(mut hooks: Vec<Demand>, allowance: Allowance) -> Vec<Demand> {
        decide(&mut hooks, allowance, 1e12);
        hooks
    }

    fn spent(hooks: &[Demand], cost_of: impl Fn(&Demand) -> f64) -> f64 {
        hooks.iter().map(|hook| cost_of(hook) * hook.setting.cost(hook.timing_share)).sum()
    }

    #[test]
    fn a_million_calls_a_second_are_cut_at_the_first_decision() {
        let mut hooks = [hook(&[0.27])];
        decide(&mut hooks, LIMITS, 1.0);
        assert!(spent(&hooks, Demand::total) <= 0.05);
    }

    #[test]
    fn a_small_excess_is_met_by_sampling_alone() {
        let setting = settled(vec![hook(&[0.051])], LIMITS)[0].setting;
        assert!(setting.sample_period > 1 && setting.duty == 1.0, "{setting:?}");
    }

    #[test]
    fn a_hook_that_cannot_sample_is_attached_for_less_time() {
        let setting = settled(vec![Demand { timing_share: 0.0, ..hook(&[0.5]) }], LIMITS)[0].setting;
        assert!(setting.sample_period == 1 && (0.08..=0.1).contains(&setting.duty), "{setting:?}");
    }

    #[test]
    fn hot_hooks_share_a_core_while_a_quiet_one_stays_exact() {
        let hooks = settled(vec![hook(&[0.2]), hook(&[0.1]), hook(&[0.3]), hook(&[0.002])], LIMITS);
        assert!((0.04..=0.05).contains(&spent(&hooks, Demand::total)));
        assert_eq!(hooks[3].setting, Setting::EXACT);
    }

    #[test]
    fn a_short_burst_stays_exact_but_a_lasting_excess_does_not() {
        let mut hooks = [hook(&[0.065])];
        decide(&mut hooks, LIMITS, 1.0);
        assert_eq!(hooks[0].setting, Setting::EXACT);
        (0..3).for_each(|_| decide(&mut hooks, LIMITS, 1.0));
        assert_ne!(hooks[0].setting, Setting::EXACT);
    }

    #[test]
    fn a_hook_becomes_exact_again_only_well_under_the_limit() {
        let mut hooks = settled(vec![hook(&[0.5])], LIMITS);
        for (cost, exact) in [(0.049, false), (0.03, true)] {
            hooks[0].by_cpu = vec![cost];
            decide(&mut hooks, LIMITS, 1.0);
            assert_eq!(hooks[0].setting == Setting::EXACT, exact, "at {cost}");
        }
    }

    #[test]
    fn the_process_takes_from_the_hooks_but_never_all() {
        let limits = Allowance { per_core: 0.05, total: 0.02 };
        assert_eq!(settled(vec![hook(&[0.015])], limits)[0].setting, Setting::EXACT);
        assert_ne!(settled(vec![hook(&[0.015])], limits.after(0.01))[0].setting, Setting::EXACT);
        assert_eq!(settled(vec![hook(&[0.004])], limits.after(1.0))[0].setting, Setting::EXACT);
    }

    #[test]
    fn limits_that_are_off_hold_nothing_back() {
        let off = Allowance { per_core: f64::INFINITY, total: f64::INFINITY };
        assert_eq!(settled(vec![hook(&[1.0, 1.0])], off.after(1.0))[0].setting, Setting::EXACT);
    }

    proptest! {
        #[test]
        fn no_mix_of_hooks_exceeds_a_limit(costs in vec(vec(0.0..0.3f64, 4), 1..12), total in 0.01..0.5f64) {
            let hooks = costs.iter().map(|by_cpu| hook(by_cpu)).collect();
            let hooks = settled(hooks, Allowance { total, ..LIMITS });
            prop_assert!(spent(&hooks, Demand::total) <= total + 1e-9);
            for cpu in 0..4 {
                prop_assert!(spent(&hooks, |hook| hook.by_cpu[cpu]) <= 0.05 + 1e-9);
            }
            prop_assert!(hooks.iter().all(|hook| hook.setting.duty > 0.0));
        }
    }
}
