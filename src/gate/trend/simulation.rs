//! Seeded histories through the real gate, for the error rates that the docs give.
//! `cargo test simulation -- --nocapture` prints them.

use statrs::distribution::{ContinuousCDF, Normal};

use super::{Point, report};
use crate::history::{PastCell, PastRun, PastTrial};
use crate::rule::{Measure, TrendRule};
use crate::stats::early::Race;
use crate::stats::trend::Verdict;

const HISTORIES: usize = 2000;

/// SplitMix64, so that the figures are the same everywhere.
struct Random(u64);

impl Random {
    fn uniform(&mut self) -> f64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (((mixed ^ (mixed >> 31)) >> 11) as f64 + 0.5) / (1u64 << 53) as f64
    }

    fn normal(&mut self) -> f64 {
        (-2.0 * self.uniform().ln()).sqrt() * (std::f64::consts::TAU * self.uniform()).cos()
    }
}

/// The share of histories that the test and the plain rule call degrading. Tasks differ in difficulty on a
/// probit scale, the mean starts at 0.70, and `shock` is how much a whole run's mean moves by chance.
fn alarms(tasks: usize, runs: usize, drift: f64, shock: f64) -> [f64; 2] {
    let (mut random, mut alarms) = (Random(1), [0, 0]);
    let (past, rule) = (PastRun::default(), TrendRule::standard(Measure::Mean));
    for _ in 0..HISTORIES {
        let ease: Vec<_> = (0..tasks).map(|_| 2.0 * random.normal()).collect();
        let mut cell = |run: usize| {
            let skill =
                5f64.sqrt() * Normal::standard().inverse_cdf(0.7 + drift * run as f64 + shock * random.normal());
            let trial = |(task, ease): (usize, &f64)| PastTrial {
                task: task.to_string().into(),
                score: Some(f64::from(skill + ease + random.normal() > 0.0)),
                ..PastTrial::default()
            };
            PastCell { trials: ease.iter().enumerate().map(trial).collect(), ..PastCell::default() }
        };
        let cells: Vec<_> = (0..runs).map(&mut cell).collect();
        let trend =
            report(&cells.iter().map(|cell| (&past, cell)).collect::<Vec<Point>>(), &rule, rule.settings.alpha).trend;
        alarms
            .iter_mut()
            .zip([trend.test_verdict, trend.threshold_verdict])
            .for_each(|(count, verdict)| *count += usize::from(verdict == Verdict::Degrading));
    }
    let shares = alarms.map(|count| count as f64 / HISTORIES as f64);
    println!("{tasks} tasks, {runs} runs, drift {drift}, shock {shock}: the test and the plain rule find {shares:?}");
    shares
}

#[test]
fn false_alarms_stay_within_alpha_where_the_plain_rules_do_not() {
    let [test, plain] = alarms(20, 5, 0.0, 0.0);
    assert!(test <= 0.05 && plain > 0.3);
    for (tasks, runs, shock) in [(20, 8, 0.0), (89, 8, 0.0), (89, 8, 0.02)] {
        assert!(alarms(tasks, runs, 0.0, shock)[0] <= 0.05);
    }
}

#[test]
fn about_three_drifts_in_four_are_found() {
    assert!((0.70..0.80).contains(&alarms(89, 8, -0.0145, 0.0)[0]));
    assert!(alarms(20, 8, -0.0145, 0.0)[0] < 0.5, "twenty tasks show little, and the docs say so");
}

#[test]
fn stopping_early_saves_trials_and_rarely_changes_a_verdict() {
    let mut random = Random(2);
    for (gap, least_saved) in [(-0.2, 0.5), (-0.1, 0.25), (0.0, 0.05), (0.1, 0.2), (0.2, 0.5)] {
        let (mut used, mut wrong) = (0, 0);
        for _ in 0..HISTORIES {
            let scores: Vec<_> = (0..89).map(|_| f64::from(random.uniform() < 0.7 + gap)).collect();
            let mut race = Race::new(0.7, scores.len());
            for score in &scores {
                used += usize::from(race.verdict.is_none());
                race.push(*score);
            }
            wrong += usize::from(race.verdict != Some(scores.iter().sum::<f64>() / 89.0 >= 0.7));
        }
        let saved = 1.0 - used as f64 / (89 * HISTORIES) as f64;
        println!("a mean {gap} from the bar: {saved:.2} of the trials saved, {wrong} of {HISTORIES} verdicts changed");
        assert!(saved > least_saved && wrong <= HISTORIES / 100);
    }
}
