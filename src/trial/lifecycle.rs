//! What happens in a started sandbox, in order: set up, run the agent, run the tests, collect, judge.

use std::path::Path;
use std::time::{Duration, Instant};

use super::collect::{TEST_LOG, collect};
use super::guard::{Guard, Verified};
use super::reward::RewardFiles;
use super::{Failure, health};
use crate::agent::{self, Kind};
use crate::job::Job;
use crate::log::{self, Log, OUTPUT_LIMIT};
use crate::sandbox::archive::{Archive, Scripts};
use crate::sandbox::{Error, Exec, Exit, Image, Sandbox};
use crate::secret::{Env, Secrets, Setting};
use crate::store::trial::{Status, Trial};

const INSTRUCTION: &str = "/evalwright/instruction.md";
const COLLECT_TIMEOUT: Duration = Duration::from_secs(900);
/// How many of a log's last lines go into a message.
const TAIL_LINES: usize = 10;

pub struct Lifecycle<'a> {
    pub job: &'a Job,
    pub sandbox: &'a dyn Sandbox,
    pub secrets: &'a Secrets,
    /// Where its logs go.
    pub folder: &'a Path,
    pub trial: &'a mut Trial,
}

impl Lifecycle<'_> {
    pub async fn run(mut self, image: &Image, started: Instant) -> Result<(), Failure> {
        let mut guard = Guard::new(self.sandbox);
        self.set_up(image).await?;
        self.trial.phases.setup_sec = Some(seconds_since(started));

        let started = Instant::now();
        let exit = self.run_agent(&mut guard).await?;
        self.trial.phases.agent_sec = Some(seconds_since(started));
        if exit == Exit::Code(agent::OUTAGE_EXIT_CODE) && !matches!(self.job.agent.kind, Kind::Oracle) {
            self.collect().await?;
            return Err(Error::passing(self.with_log("the agent reported an outage", self.agent_log())).into());
        }

        let started = Instant::now();
        let verified = match exit {
            Exit::TimedOut if !guard.kill_agent().await? => {
                Verified::CouldNotRun("the agent's processes could not be ended".into())
            }
            _ => self.run_tests(&guard).await?,
        };
        self.trial.phases.verifier_sec = Some(seconds_since(started));
        if let (Verified::CouldNotRun(reason), false) = (&verified, guard.agent_ran()) {
            return Err(Error::lasting(format!(
                "bash did not start in the sandbox, and every task needs it: {reason}"
            ))
            .into());
        }

        let rewards = self.collect().await?;
        (self.trial.status, self.trial.message) = self.judge(exit, verified, &rewards);
        Ok(())
    }

    /// The tests are not among these files, and the solution only for the oracle.
    async fn set_up(&self, image: &Image) -> Result<(), Error> {
        let task = &self.job.task;
        let mut files = Archive::default();
        for folder in ["/logs", "/logs/agent", "/logs/verifier", "/logs/artifacts"] {
            files.folder(folder, 0o777);
        }
        files.text(INSTRUCTION, &task.instruction);
        if let Some(loose) = task.loose_files() {
            let workdir = self.job.needs.workdir.as_deref().or(image.workdir.as_deref());
            files.tree(loose, workdir.unwrap_or("/"), Scripts::AsTheyAre);
        }
        for (tree, path) in [(self.job.solution(), "/solution"), (self.job.agent_files(), agent::FILES)] {
            if let Some(tree) = tree {
                files.folder(path, 0o755);
                files.tree(tree, path, Scripts::Mended);
            }
        }
        self.sandbox.put(files.pack().await?).await?;
        match &task.config.environment.healthcheck {
            Some(check) => health::await_healthy(self.sandbox, check).await,
            None => Ok(()),
        }
    }

    async fn run_agent(&mut self, guard: &mut Guard<'_>) -> Result<Exit, Failure> {
        let (command, stdin) = match &self.job.agent.kind {
            Kind::Nop => return Ok(Exit::Code(0)),
            Kind::Oracle => ("/solution/solve.sh", "/dev/null"),
            Kind::Command { command, .. } => (command.as_str(), INSTRUCTION),
        };
        let phase = &self.job.task.config.agent;
        let phase = self.phase(&self.agent_env(), &phase.user, phase.timeout_sec);
        let mut log = Log::create(&self.folder.join(self.agent_log()), OUTPUT_LIMIT, self.secrets.redactor())?;
        let exit = guard.run_agent(command, stdin, phase, &mut |bytes| log.push(bytes)).await;
        if log.finish()? > 0 {
            self.trial.warnings.push(format!("cut in the middle for its size: `{}`", self.agent_log()));
        }
        match exit? {
            Exit::Code(code) => self.trial.agent.exit_code = Some(code),
            Exit::TimedOut => self.trial.agent.timed_out = true,
        }
        Ok(self.trial.agent.exit_code.map_or(Exit::TimedOut, Exit::Code))
    }

    fn agent_env(&self) -> Env {
        let environment = &self.job.task.config.environment;
        let servers =
            (!environment.mcp_servers.is_empty()).then(|| serde_json::json!(environment.mcp_servers).to_string());
        let given = [
            ("EVALWRIGHT_INSTRUCTION", Some(INSTRUCTION.to_owned())),
            ("EVALWRIGHT_ATTEMPT", Some(self.trial.attempt.to_string())),
            ("EVALWRIGHT_MCP_SERVERS", servers),
            ("EVALWRIGHT_SKILLS_DIR", environment.skills_dir.clone()),
            ("DEBIAN_FRONTEND", self.job.solution().map(|_| "noninteractive".to_owned())),
        ];
        let given = given.into_iter().filter_map(|(name, value)| Some((name.to_owned(), Setting::Plain(value?))));
        given.chain(self.job.solution_env.clone()).chain(self.job.agent.variables()).collect()
    }

    fn agent_log(&self) -> &'static str {
        if matches!(self.job.agent.kind, Kind::Oracle) { "agent/oracle.txt" } else { "agent/output.txt" }
    }

    async fn run_tests(&self, guard: &Guard<'_>) -> Result<Verified, Error> {
        let mut files = Archive::default();
        // Made again, in case the agent has removed one, locked it or put a link in its place.
        for (folder, mode) in [("/logs", 0o777), ("/logs/verifier", 0o777), ("/tests", 0o755)] {
            files.folder(folder, mode);
        }
        files.tree(&self.job.task.tests, "/tests", Scripts::Mended);
        self.sandbox.put(files.pack().await?).await?;
        let verifier = &self.job.task.config.verifier;
        guard.run_tests(self.phase(&self.job.verifier_env, &verifier.user, Some(verifier.timeout_sec))).await
    }

    fn phase(&self, env: &Env, user: &Option<String>, timeout_sec: Option<f64>) -> Exec {
        Exec {
            env: self.secrets.expose(env),
            user: user.clone(),
            timeout: timeout_sec.map(Duration::from_secs_f64),
            ..Exec::default()
        }
    }

    async fn collect(&mut self) -> Result<RewardFiles, Failure> {
        let collected =
            tokio::time::timeout(COLLECT_TIMEOUT, collect(self.sandbox, self.folder, self.secrets.redactor())).await;
        let collected = collected.map_err(|_| Error::passing("the sandbox's logs took too long to read"))??;
        self.trial.warnings.extend(collected.warnings);
        match agent::read_usage(&self.folder.join("agent")) {
            Ok(usage) => self.trial.usage = usage,
            Err(error) => self.trial.warnings.push(error.to_string()),
        }
        Ok(collected.rewards)
    }

    fn judge(&mut self, exit: Exit, verified: Verified, rewards: &RewardFiles) -> (Status, Option<String>) {
        let config = &self.job.task.config;
        let rewards = match verified {
            Verified::Tampered => {
                return (Status::Tampered, Some("something other than the tests wrote the reward".into()));
            }
            Verified::Ran => rewards.parse().map_err(|error| error.to_string()),
            Verified::TimedOut => Err(format!("the tests did not end within {} s", config.verifier.timeout_sec)),
            Verified::CouldNotRun(reason) => Err(format!("the tests could not run: {reason}")),
        };
        match rewards {
            Ok(rewards) => self.trial.rewards = rewards,
            Err(problem) => return (Status::VerifierError, Some(self.with_log(&problem, TEST_LOG))),
        }
        match exit {
            Exit::Code(0) => (Status::Scored, None),
            Exit::TimedOut => {
                let limit = config.agent.timeout_sec.unwrap_or_default();
                (Status::AgentTimeout, Some(format!("the agent was stopped after {limit} s")))
            }
            // Many solutions end on a command whose failure does not matter.
            Exit::Code(code) if matches!(self.job.agent.kind, Kind::Oracle) => {
                self.trial.warnings.push(format!("the solution exited with code {code}"));
                (Status::Scored, None)
            }
            Exit::Code(code) => {
                let cause = if code == 137 && self.job.needs.memory_mb.is_some() {
                    ", as when it runs out of memory"
                } else {
                    ""
                };
                (
                    Status::AgentFailed,
                    Some(self.with_log(&format!("the agent exited with code {code}{cause}"), self.agent_log())),
                )
            }
        }
    }

    fn with_log(&self, message: &str, log: &str) -> String {
        format!("{message}\n{}", log::tail(&self.folder.join(log), TAIL_LINES)).trim_end().to_owned()
    }
}

/// To the millisecond.
fn seconds_since(start: Instant) -> f64 {
    start.elapsed().as_millis() as f64 / 1000.0
}
