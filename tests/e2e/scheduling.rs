//! Tests how trials and steps overlap, the order in which trials start, the limits on concurrency and on a machine's CPUs
//! and memory, the images that are prepared ahead, and retries.

use std::fs::File;

use rustix::process::Signal;

use crate::support::hold::Hold;
use crate::support::limited_registry::{LimitedRegistry, OWN};
use crate::support::proxy::Proxy;
use crate::support::registry::Registry;
use crate::support::*;

on_both!(trials_wait_for_their_cpus_unless_the_machine_is_overcommitted, criteria_wait_for_their_tasks_memory);

const TIMED: &str = "date +%s%N; sleep 1.5; date +%s%N";

/// Returns the greatest number of agents that ran at once, among the trials that `chosen` picks.
fn peak(project: &Project, run: &Json, chosen: impl Fn(&Json) -> bool) -> usize {
    let span = |trial| -> Vec<u128> {
        project.log(trial, "agent/output.txt").lines().map(|line| line.parse().unwrap()).collect()
    };
    let spans: Vec<_> = run["trials"].as_array().unwrap().iter().filter(|trial| chosen(trial)).map(span).collect();
    spans.iter().map(|at| spans.iter().filter(|other| (other[0]..other[1]).contains(&at[0])).count()).max().unwrap()
}

#[test]
fn limits_hold_for_each_sandbox_and_agent_across_steps() {
    let project = Project::new(need!(rig::local()));
    project.task("a").task("b").task("c").pipeline(&format!(
        "agents:
  scarce: {{command: '{TIMED}', concurrency: 1}}
  plenty: {{command: '{TIMED}', version: 2}}
sandboxes:
  three: {{use: BOX, concurrency: 3}}
steps:
  one:
    matrix: {{agent: [scarce, plenty]}}
    eval: {{dataset: all, sandbox: three}}
  two:
    eval: {{dataset: all, sandbox: three, agent: plenty, model: two}}
  other:
    eval: {{dataset: all, sandbox: BOX, agent: plenty, model: other, attempts: 2}}
"
    ));
    let run = project.run("", 0);
    assert_eq!(peak(&project, &run, |trial| trial["agent"] == "scarce"), 1);
    assert_eq!(peak(&project, &run, |trial| trial["step"] != "other"), 3);
    assert_eq!(peak(&project, &run, |trial| trial["step"] == "other"), 4, "the default");
    assert_eq!(peak(&project, &run, |_| true), 7);
    assert_eq!(peak(&project, &project.run("--refresh --step other --n-concurrent 6", 0), |_| true), 6);
}

#[test]
fn the_trials_of_cells_are_interleaved() {
    let project = Project::new(need!(rig::any()));
    project
        .task("a")
        .task("b")
        .pipeline("steps:\n  main:\n    matrix: {model: [x, y]}\n    eval: {dataset: all, agent: nop, sandbox: BOX}\n");
    let output = project.call("run -n 1").exits(0);
    let order: Vec<_> =
        output.stderr.lines().filter_map(|line| line.split_once("] main ")?.1.split(':').next()).collect();
    assert_eq!(order, ["[x] a", "[y] a", "[x] b", "[y] b"]);
}

#[test]
fn independent_steps_overlap() {
    let meet = |own, other| {
        format!(
            "  {own}:\n    run: touch {own}; for _ in $(seq 600); do test -e {other} && exit; sleep 0.1; done; exit 1\n"
        )
    };
    Project::offline().pipeline(&format!("steps:\n{}{}", meet("left", "right"), meet("right", "left"))).run("", 0);
}

#[test]
fn an_outage_is_tried_three_times_never_scored_and_never_reused() {
    let project = Project::new(need!(rig::any()));
    project
        .task("down")
        .task("up")
        .agent("if grep -q down; then echo {\\\"cost_usd\\\":2} >/logs/agent/usage.json; echo 503 from the provider; exit 75; fi; echo 42 >answer");
    let first =
        project.call("run --format json").exits(3).says("trying again in 1 s").says("trying again in 4 s").json();
    assert_eq!(column(&first["trials"], "status"), json!(["infra_error", "scored"]));
    assert_eq!(first["trials"][0]["message"], "the agent reported an outage\n503 from the provider");
    assert_eq!((&first["cells"][0]["scored"], &first["spent_usd"]), (&json!(1), &json!(6.0)));
    assert_eq!(project.stored_trials().len(), 4);
    let plan = project.plan("");
    assert_eq!(column(&plan["trials"], "reason"), json!(["it ended in an infrastructure error", "cached"]));
    assert_eq!(plan["continues"], first["run_id"]);
}

/// Returns the task of each trial that the engine's log says has started, in order.
fn starts(log: &str) -> Vec<&str> {
    log.lines().filter_map(|line| line.split_once("starting `")?.1.split('`').next()).collect()
}

/// Runs the pipeline afresh, and returns its tasks in the order in which they started.
#[track_caller]
fn start_order(project: &Project, flags: &str, code: i32) -> String {
    starts(&project.call(&format!("run -v --refresh --restart {flags}")).exits(code).stderr).join(" ")
}

/// Returns a project whose tasks `a` to `d` have the time limits 100, 400, 200 and 300.
fn with_limits(sandbox: Sandbox) -> Project {
    let project = Project::new(sandbox);
    for (task, limit) in [("a", 100), ("b", 400), ("c", 200), ("d", 300)] {
        project.task(task).write(&format!("tasks/{task}/task.toml"), format!("[agent]\ntimeout_sec = {limit}\n"));
    }
    project
}

/// Replaces the durations in the rows of every stored run.
fn set_durations(project: &Project, seconds: &Json) {
    for index in project.store_files().into_iter().filter(|file| file.ends_with("index.jsonl")) {
        let rewrite = |line: &str| {
            let mut row: Json = serde_json::from_str(line).unwrap();
            row["duration_sec"] = seconds[row["task"].as_str().unwrap()].clone();
            format!("{row}\n")
        };
        let rows: String = std::fs::read_to_string(&index).unwrap().lines().map(rewrite).collect();
        std::fs::write(index, rows).unwrap();
    }
}

fn expected_seconds(project: &Project, flags: &str) -> Json {
    project.run(&format!("--dry-run --refresh --restart {flags}"), 0)["estimate"]["duration_sec"].clone()
}

#[test]
fn long_trials_start_first_by_their_limits_and_then_by_earlier_durations() {
    let project = with_limits(need!(rig::any()));
    project.agent("true").replace("evalwright.yaml", "    files: agent", "    files: agent\n    model: acme/x");
    assert_eq!(start_order(&project, "-n 2", 0), "b d c a");

    let durations = json!({"a": 30, "b": 10, "c": 60, "d": 20});
    set_durations(&project, &durations);
    assert_eq!([expected_seconds(&project, "-n 2"), expected_seconds(&project, "-n 1")], [60.0, 120.0]);
    assert_eq!(start_order(&project, "-n 2", 0), "c a d b");

    // A model with no history goes by the other one's, which is good for an order but not for an estimate.
    set_durations(&project, &durations);
    project.replace("evalwright.yaml", "    eval:", "    matrix: {model: [acme/y, acme/z]}\n    eval:");
    assert_eq!(expected_seconds(&project, "-n 2"), Json::Null);
    assert_eq!(start_order(&project, "-n 2", 0), "c c a a d d b b");
}

#[test]
fn a_gate_that_stops_early_keeps_its_seeded_order() {
    let project = with_limits(need!(rig::any()));
    project
        .oracle()
        .append("evalwright.yaml", "  bar:\n    gate: {of: main, threshold: {min: 1}, stop_early: true, seed: 1}\n");
    let seeded = start_order(&project, "-n 1", 0);
    assert!(!["a b c d", "b d c a"].contains(&seeded.as_str()), "this seed shows nothing: {seeded}");
    set_durations(&project, &json!({"a": 1, "b": 4, "c": 2, "d": 3}));
    assert_eq!(start_order(&project, "-n 4", 0), seeded);
}

#[test]
fn a_budget_that_may_stop_the_run_is_not_spent_on_the_longest_trials() {
    let project = with_limits(need!(rig::any()));
    project.agent("echo '{\"cost_usd\": 1}' >/logs/agent/usage.json");
    project.replace("evalwright.yaml", "    files: agent", "    files: agent\n    reports_cost: true");
    assert_eq!(start_order(&project, "-n 2 --budget-usd 100", 0), "b d c a");
    set_durations(&project, &json!({"a": 1, "b": 4, "c": 2, "d": 3}));
    assert_eq!(start_order(&project, "-n 2 --budget-usd 2", 3), "a b");
}

#[test]
fn a_run_that_is_cut_short_gets_no_verdict_from_its_long_trials() {
    let project = with_limits(need!(rig::any()));
    project.agent("grep -q '[bd]' || { echo waiting; sleep 300; }; echo 42 >answer");
    project.append("evalwright.yaml", "  bar:\n    gate: {of: main, threshold: {min: 1}, max_missing: 0.5}\n");
    let running = project.spawn("run -n 2 --format json");
    wait_until("the short trials have started", || project.agents_saying("waiting") == 2);
    running.signal(Signal::INT);
    let run = running.wait().exits(130).says("not a fair sample of the tasks").json();
    assert_eq!(column(&run["trials"], "score"), json!([null, 1.0, null, 1.0]));
    assert_eq!(run["gates"][0]["verdict"], "incomplete");
    assert_holds(message(&run["gates"][0]), "`max_missing` does not cover cancelled trials");
}

fn trials_wait_for_their_cpus_unless_the_machine_is_overcommitted(sandbox: Sandbox) {
    let project = Project::new(sandbox);
    let cpus: f64 = match sandbox {
        Sandbox::Docker => rig::output_of("docker", &["info", "--format={{.NCPU}}"]).trim().parse().unwrap(),
        _ => std::thread::available_parallelism().unwrap().get() as f64,
    };
    for task in ["a", "b", "c", "d"] {
        project.task(task).write(&format!("tasks/{task}/task.toml"), format!("environment.cpus = {}", cpus * 0.4));
    }
    project.pipeline(
        "sandboxes:\n  box: {use: BOX}\nsteps:\n  main:\n    eval: {dataset: all, agent: nop, sandbox: box}\n",
    );
    // The note comes when the first trial has to wait, which is before any trial can have ended.
    let started_at_once = |flags: &str| {
        let log = project.call(&format!("run -v --refresh {flags}")).exits(0).stderr;
        let parts: Vec<_> = log.split("note: fewer trials run at once").collect();
        assert!(parts.len() <= 2, "{log}");
        (starts(parts[0]).len(), parts.len() == 2)
    };
    assert_eq!(started_at_once("-n 8"), (2, true));

    set_durations(&project, &json!({"a": 10, "b": 10, "c": 10, "d": 10}));
    assert_eq!([expected_seconds(&project, ""), expected_seconds(&project, "--overcommit 2")], [20.0, 10.0]);
    project.replace("evalwright.yaml", "box: {", "box: {overcommit: 1.25, ");
    assert_eq!(started_at_once(""), (3, true));
    assert_eq!(started_at_once("--overcommit 2"), (4, false));
}

#[test]
fn a_task_that_needs_the_whole_machine_runs_first_and_alone() {
    let project = Project::new(need!(rig::any()));
    project.task("a").task("b").task("c").agent("date +%s%N; sleep 0.3; date +%s%N");
    project.write("tasks/c/task.toml", "agent.timeout_sec = 60\nenvironment.memory_mb = 100000000");
    project.replace("evalwright.yaml", "    eval:", "    matrix: {model: [x, y]}\n    eval:");
    let output = project.call("run -v --format json").exits(0).says("`c` asks for 100000000 MB");
    assert_eq!(starts(&output.stderr), ["c", "c", "a", "a", "b", "b"]);
    let run = output.json();
    for other in ["a", "b"] {
        let is_chosen = |trial: &Json| trial["task"] == "c" || (trial["task"] == other && trial["model"] == "x");
        assert_eq!(peak(&project, &run, is_chosen), 1);
    }
}

fn criteria_wait_for_their_tasks_memory(sandbox: Sandbox) {
    let project = Project::new(sandbox);
    for task in ["a", "b", "c"] {
        project.task(task).write(&format!("tasks/{task}/task.toml"), "environment.memory_mb = 100000000");
    }
    // The trials are cached in the second run, so only the criteria contact the sandbox's machine.
    project.oracle().run("", 0);
    let timed = "date +%s%N; sleep 0.5; date +%s%N";
    project.append(
        "evalwright.yaml",
        &format!("  timed:\n    score: {{of: main, criteria: {{a: {{command: '{timed}'}}}}}}\n"),
    );
    let run = project.run("", 0);
    let rows = run["trials"].as_array().unwrap().iter().filter(|row| row["step"] == "timed");
    let mut spans: Vec<Vec<_>> =
        rows.map(|row| row["criteria"][0]["reasoning"].as_str().unwrap().lines().collect()).collect();
    spans.sort();
    let times = spans.concat();
    assert!(times.len() == 6 && times.is_sorted(), "the commands overlapped: {spans:?}");
}

#[test]
fn overcommit_is_refused_below_one_and_on_a_hosted_service() {
    let project = Project::offline();
    project.task("a").oracle().call("plan --overcommit 0.5").exits(2).says("a number from 1 to 1000");
    project.append("evalwright.yaml", "sandboxes:\n  local: {use: daytona, overcommit: 2}\n");
    project.call("check").exits(2).says("`overcommit`").says("`docker`, `local` or `auto`");
}

#[test]
fn the_next_images_are_pulled_once_while_a_trial_runs_and_a_cached_trial_pulls_none() {
    let registry = need!(LimitedRegistry::start());
    let mut project = Project::new(Sandbox::Docker);
    let hold = Hold::new(&project, "agent");
    for task in ["a", "b", "c", "d", "e"] {
        let config = format!("[environment]\ndocker_image = '{}'\n", registry.image(task, OWN));
        project.task(task).write(&format!("tasks/{task}/task.toml"), config);
    }
    project.agent(&format!("if grep -q a; then {}; fi", hold.script())).run("-i b", 0);
    project.call("cache gc --max-images 0").exits(0);
    assert_eq!(registry.fetches(), 1);

    let daemon = need!(Proxy::start());
    project.set_env("DOCKER_HOST", &daemon.address);
    let log = File::create(project.path("log")).unwrap();
    let running = Running::of(project.prepare(BINARY).args(["run", "-v", "-n", "1"]).stderr(log));
    wait_until("two images are pulled ahead", || registry.fetches() == 4);
    hold.release();
    running.wait().exits(0);
    let log = project.read("log");
    let while_first_ran = log.split("starting `c`").next().unwrap();
    let ahead = while_first_ran.lines().filter_map(|line| line.split_once("an image for `")?.1.split('`').next());
    assert_eq!(ahead.collect::<Vec<_>>(), ["c", "d"]);
    assert_eq!((registry.fetches(), daemon.count("/images/create?")), (5, 4));
}

/// Runs the tasks `a` to `c` one at a time. The images of `b` and `c` must be built before the agent of `a` may end, and
/// the build of `c` fails. A build that ran a second time would wait until the test fails.
fn builds_run_ahead_and_reach_their_trials(project: &Project, logged_line: &str) {
    let [agent, good, bad] = ["agent", "good", "bad"].map(|name| Hold::new(project, name));
    project
        .task("a")
        .task("b")
        .task("c")
        .write("tasks/a/solution/solve.sh", format!("#!/bin/bash\n{}", agent.script()));
    for (task, hold, code) in [("b", &good, 0), ("c", &bad, 7)] {
        let script = format!("echo built-$((6 * 7)); {}; exit {code}", hold.script());
        project.append(
            &format!("tasks/{task}/environment/Dockerfile"),
            &format!("RUN {}\n", json!(["bash", "-c", script])),
        );
        let config = "environment.build_timeout_sec = 120";
        project.write(&format!("tasks/{task}/task.toml"), config);
    }
    let running = project.spawn("run -n 1 --format json");
    [good, bad, agent].iter().for_each(Hold::release);
    let run = running.wait().exits(3).json();
    assert_eq!(column(&run["trials"], "status"), json!(["scored", "scored", "infra_error"]));
    assert_holds(message(&run["trials"][2]), "built-42");
    for task in ["b", "c"] {
        let log = project.call(&format!("logs {task} --only build")).exits(0).stdout;
        assert_eq!(log.lines().filter(|line| line.ends_with(logged_line)).count(), 1, "{log}");
    }
}

#[test]
fn docker_builds_ahead() {
    let project = Project::new(need!(rig::docker()));
    builds_run_ahead_and_reach_their_trials(project.oracle(), "built-42");
}

#[test]
fn a_remote_sandbox_builds_ahead() {
    need!(rig::program("python3"));
    let registry = need!(Registry::start());
    let project = crate::plugins::example_project(&registry);
    builds_run_ahead_and_reach_their_trials(&project, "building the image, unless the service has it");
}
