//! Tests the runner's failure paths in a scripted sandbox.

use std::fs;
use std::time::Duration;

use super::scripted::{Script, Scripted};
use super::spec::{ResolvedTaskStep, SandboxSpec};
use super::*;
use crate::agent::{Agent, Kind};
use crate::dataset::{Filter, Loader, TaskFolder};
use crate::gateway::Budget;
use crate::model::network::Policy;
use crate::model::secret::{Env, Secrets};
use crate::model::tree::Depth;
use crate::sandbox::{Condition, Exit, ImageSource, Incident, SandboxRequirements, Settings};
use crate::store::Store;

fn spec(folder: &Path) -> TrialSpec {
    fs::create_dir_all(folder.join("tests")).unwrap();
    for (file, text) in
        [("task.toml", "environment.docker_image = 'image'"), ("instruction.md", "Work."), ("tests/test.sh", "true")]
    {
        fs::write(folder.join(file), text).unwrap();
    }
    let located = TaskFolder { name: "task".into(), path: folder.to_owned(), is_canonical: false, origin: None };
    let task = Loader::new(Depth::Content).load(vec![located], &Filter::default(), &mut Default::default()).remove(0);
    let requirements = SandboxRequirements::of(ImageSource::Ready("image".into()), Duration::from_secs(60));
    let step = ResolvedTaskStep {
        instruction: "Work.".into(),
        agent_timeout_sec: Some(60.0),
        verifier_timeout_sec: 60.0,
        verifier_env: Env::new(),
        agent_network: Policy::Public,
        verifier_network: Policy::Public,
        artifacts: Vec::new(),
        verifier_sandbox: None,
    };
    TrialSpec {
        task,
        agent: Agent::of_kind(Kind::Command { command: "work".into(), files: None }, Arc::default()).into(),
        launch: None,
        sandbox: Settings::Local { host_network: false },
        host_programs: None,
        is_private: false,
        agent_sandbox: SandboxSpec {
            requirements,
            network: Policy::Public,
            env: Env::new(),
            compose_env: Env::new(),
            files: None,
            loose_files: None,
        },
        steps: vec![step],
        solution_env: Env::new(),
        control_env: None,
        model_address: None,
        observed: None,
        snapshots: Snapshots::Automatic,
        is_isolated: false,
        image_error: None,
        audits_git: false,
        diagnosis: None,
        keep: None,
        image_platform: None,
        scoring: Default::default(),
    }
}

/// Runs a trial. Returns its status, whether it would be retried, and whether it has a snapshot to regrade.
async fn ending(script: Script) -> (Status, bool, bool) {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(Some(&folder.path().join("store")), None).unwrap();
    store.create().unwrap();
    let places = (store.clone(), store.new_scratch(&()).unwrap());
    let context = Context::new(
        "run".into(),
        places,
        Secrets::from_host([], &Default::default()),
        Default::default(),
        Budget::new(None).into(),
        u64::MAX,
    );
    let spec = Arc::new(spec(&folder.path().join("task")));
    let backend = Scripted { script, ..Scripted::default() };
    let ended = run(&context, &backend, &spec, key::inputs(&spec, 1), 1, None, Monitor::default()).await.unwrap();
    let TrialEnd::Stored { trial, feedback } = ended else { panic!("nothing interrupted it") };
    assert!(backend.count("agent") <= 1);
    assert_eq!(backend.count("stop"), usize::from(backend.script.failing != Some("start")), "no sandbox is left");
    (trial.status, feedback.retryable, store.snapshot(&trial.execution_id).is_some())
}

#[tokio::test]
async fn a_failed_call_is_the_agents_only_if_the_agent_broke_the_sandbox() {
    use Condition::{BrokenByAgent, Lost, Running};
    for (call, condition, expected) in [
        ("start", Lost, (Status::InfraError, true, false)),
        ("put", BrokenByAgent, (Status::InfraError, true, false)),
        ("agent", Lost, (Status::InfraError, true, false)),
        ("agent", BrokenByAgent, (Status::VerifierError, false, false)),
        ("get /logs/agent", Running, (Status::InfraError, true, false)),
        ("changes", Running, (Status::Scored, false, false)),
        ("verify", Lost, (Status::InfraError, true, true)),
        ("verify", BrokenByAgent, (Status::VerifierError, false, true)),
        ("get /logs", Running, (Status::InfraError, true, true)),
    ] {
        assert_eq!(ending(Script { failing: Some(call), condition, ..Script::default() }).await, expected, "{call}");
    }
}

#[tokio::test]
async fn a_fault_of_the_host_spoils_only_the_phase_that_it_struck() {
    for (incident, reward, expected) in [
        (("agent", Incident::HostMemory), "0", (Status::InfraError, true, false)),
        (("agent", Incident::HostMemory), "1", (Status::Scored, false, false)),
        (("verify", Incident::HostMemory), "0", (Status::InfraError, true, true)),
        (("agent", Incident::HostDiskFull), "0", (Status::InfraError, false, false)),
        (("verify", Incident::HostDiskFull), "0", (Status::InfraError, true, true)),
        (("agent", Incident::DiskLimit), "0", (Status::Scored, false, true)),
    ] {
        assert_eq!(
            ending(Script { incident: Some(incident), reward, ..Script::default() }).await,
            expected,
            "{incident:?}"
        );
    }
}

#[tokio::test]
async fn an_agent_that_cannot_be_killed_is_not_graded_and_not_tried_again() {
    let exits = vec![("agent", Exit::TimedOut), ("kill", Exit::Code(1))];
    assert_eq!(ending(Script { exits, reward: "1", ..Script::default() }).await, (Status::VerifierError, false, false));
}
