//! Declares the flags of `harbor run` that evalwright accepts. The doc comments are the help that users read.

use std::path::PathBuf;

use clap::Args;

use crate::util::flag_values::{amount, name_and_value};

// The flags of `harbor run` that also apply to a pipeline file.
#[derive(Args)]
pub struct TaskPatterns {
    /// Select only the tasks whose names match; may be repeated. With a pipeline, the run is partial: it has no
    /// verdict, and enters no history
    #[arg(short, long, visible_alias = "task-name", value_name = "PATTERN")]
    pub include_task_name: Vec<String>,
    /// Leave out the tasks whose names match; may be repeated. With a pipeline, the run is partial
    #[arg(short = 'x', long, value_name = "PATTERN")]
    pub exclude_task_name: Vec<String>,
}

#[derive(Args, Default, PartialEq)]
// As in Harbor, a flag that takes one value may be repeated, and the last value counts.
#[command(next_help_heading = "Harbor's flags, in place of a pipeline", args_override_self = true)]
pub struct HarborFlags {
    /// A Harbor job file, in YAML or JSON; may be repeated
    #[arg(short, long, value_name = "FILE")]
    pub(super) config: Vec<PathBuf>,
    /// A task or a folder of tasks. With --repo, a folder in that repository
    #[arg(short, long)]
    pub(super) path: Vec<String>,
    /// A dataset: name@version from a registry, or org/name@ref from the package registry
    #[arg(short, long, conflicts_with = "path")]
    pub(super) dataset: Vec<String>,
    /// One task of the package registry, as org/name@ref. With a dataset, the same as --include-task-name
    #[arg(short, long)]
    pub(super) task: Vec<String>,
    /// The git repository that holds the task at --path
    #[arg(long, value_name = "URL", requires = "path", conflicts_with = "repo")]
    pub(super) task_git_url: Option<String>,
    /// The commit of --task-git-url
    #[arg(long, value_name = "COMMIT", requires = "task_git_url")]
    pub(super) task_git_commit: Option<String>,
    /// A git repository of tasks: a URL, or org/name[@ref] on GitHub
    #[arg(long)]
    pub(super) repo: Option<String>,
    /// Select only the first N tasks
    #[arg(short = 'l', long, value_name = "N")]
    pub(super) n_tasks: Option<u32>,
    /// A paragraph to add to each instruction; may be repeated
    #[arg(long, value_name = "TEXT")]
    pub(super) extra_instruction: Vec<String>,
    /// A file whose text is added to each instruction; may be repeated
    #[arg(long, value_name = "FILE")]
    pub(super) extra_instruction_path: Vec<String>,
    /// A built-in agent, a Python class as MODULE:CLASS, acp:ID, harbor:NAME for Harbor's own version of an agent, or a
    /// definition file [default: oracle]
    #[arg(short, long)]
    pub(super) agent: Vec<String>,
    /// The older way to give --agent a Python class
    #[arg(long, value_name = "MODULE:CLASS")]
    pub(super) agent_import_path: Option<String>,
    /// The model; may be repeated
    #[arg(short, long)]
    pub(super) model: Vec<String>,
    /// An option for the agent; may be repeated
    #[arg(long, visible_alias = "ak", value_name = "NAME=VALUE", value_parser = name_and_value)]
    pub(super) agent_kwarg: Vec<(String, String)>,
    /// The agent's `reasoning_effort`
    #[arg(long, value_name = "LEVEL")]
    pub(super) effort: Option<String>,
    /// A skill, a folder of skills, or a repository with a `skills` folder; may be repeated
    #[arg(long, visible_alias = "skills", value_name = "SOURCE")]
    pub(super) skill: Vec<String>,
    /// MCP servers, from a file like .mcp.json; may be repeated
    #[arg(long, value_name = "FILE")]
    pub(super) mcp_config: Vec<String>,
    /// The environment variable that holds the model's API key, if it is not the provider's usual variable
    #[arg(long, value_name = "NAME")]
    pub(super) api_key_name: Option<String>,
    /// An environment variable for the agent; may be repeated
    #[arg(long, visible_alias = "ae", value_name = "NAME=VALUE", value_parser = name_and_value)]
    pub(super) agent_env: Vec<(String, String)>,
    /// An environment variable for the tests; may be repeated
    #[arg(long, visible_alias = "ve", value_name = "NAME=VALUE", value_parser = name_and_value)]
    pub(super) verifier_env: Vec<(String, String)>,
    /// The URL of the model's API
    #[arg(long, value_name = "URL")]
    pub(super) base_url: Option<String>,
    /// A host that the agent may reach when a task restricts the network; may be repeated
    #[arg(long, value_name = "HOST")]
    pub(super) allow_agent_host: Vec<String>,
    /// The sandbox [default: docker]
    #[arg(short, long)]
    pub(super) env: Option<String>,
    /// A setting of the sandbox, by Harbor's name or by its name in a pipeline; may be repeated
    #[arg(long, visible_alias = "ek", value_name = "NAME=VALUE", value_parser = name_and_value)]
    pub(super) environment_kwarg: Vec<(String, String)>,
    /// The name of the pipeline and of the job folder
    #[arg(long, value_name = "NAME")]
    pub(super) job_name: Option<String>,
    /// Also write the run as a Harbor job folder in this folder
    #[arg(short = 'o', long, value_name = "DIR")]
    pub(super) jobs_dir: Option<String>,
    /// How many times to run each task
    #[arg(short = 'k', long, value_name = "N")]
    pub(super) n_attempts: Option<u32>,
    /// How many trials of an agent may run at once
    #[arg(long, value_name = "N")]
    pub(super) n_concurrent_agents: Option<u32>,
    /// How many times to retry a trial after an infrastructure error [default: 2]
    #[arg(short = 'r', long, value_name = "N")]
    pub(super) max_retries: Option<u32>,
    /// Multiply every time limit
    #[arg(long, value_name = "X", value_parser = amount)]
    pub(super) timeout_multiplier: Option<f64>,
    /// Multiply the agent's time limit
    #[arg(long, value_name = "X", value_parser = amount)]
    pub(super) agent_timeout_multiplier: Option<f64>,
    /// Multiply the time limit for setting up an agent that is written for Harbor
    #[arg(long, value_name = "X", value_parser = amount)]
    pub(super) agent_setup_timeout_multiplier: Option<f64>,
    /// Multiply the tests' time limit
    #[arg(long, value_name = "X", value_parser = amount)]
    pub(super) verifier_timeout_multiplier: Option<f64>,
    /// Multiply the time limit for building or pulling the image
    #[arg(long, value_name = "X", value_parser = amount)]
    pub(super) environment_build_timeout_multiplier: Option<f64>,
    /// Build the Dockerfile even if a task names a prebuilt image
    #[arg(long, overrides_with = "no_force_build")]
    pub(super) force_build: bool,
    /// Use a task's prebuilt image, even if the job file sets `force_build`
    #[arg(long)]
    pub(super) no_force_build: bool,
    /// Override each task's number of CPUs
    #[arg(long, value_name = "N")]
    pub(super) override_cpus: Option<f64>,
    /// Override each task's memory
    #[arg(long, value_name = "MB")]
    pub(super) override_memory_mb: Option<u64>,
    /// Override each task's disk space
    #[arg(long, value_name = "MB")]
    pub(super) override_storage_mb: Option<u64>,
    /// Override each task's number of GPUs
    #[arg(long, value_name = "N")]
    pub(super) override_gpus: Option<u64>,
    /// A path in the sandbox to save with each trial; may be repeated
    #[arg(long, value_name = "PATH")]
    pub(super) artifact: Vec<String>,
    /// The same as --keep-sandbox
    #[arg(long, overrides_with = "delete")]
    pub(super) no_delete: bool,
    // The remaining flags ask for what evalwright does anyway, or get a warning that they have no effect.
    #[arg(long, hide = true)]
    pub(super) retry_include: Vec<String>,
    #[arg(long, hide = true)]
    pub(super) retry_exclude: Vec<String>,
    #[arg(long, hide = true)]
    pub(super) agent_include_logs: Vec<String>,
    #[arg(long, hide = true)]
    pub(super) agent_exclude_logs: Vec<String>,
    #[arg(long, hide = true)]
    pub(super) verifier_include_logs: Vec<String>,
    #[arg(long, hide = true)]
    pub(super) verifier_exclude_logs: Vec<String>,
    #[arg(long, hide = true)]
    pub(super) cpus: Option<String>,
    #[arg(long, hide = true)]
    pub(super) memory: Option<String>,
    #[arg(long, hide = true)]
    pub(super) skip_credential_checks: bool,
    #[arg(long, hide = true)]
    pub(super) delete: bool,
    #[arg(long, hide = true)]
    pub(super) no_stream: bool,
    #[arg(long, hide = true)]
    pub(super) enable_verification: bool,
    #[arg(
        long,
        hide = true,
        aliases = ["no-export-sharegpt", "no-export-push", "no-export-instruction-metadata", "no-export-verifier-metadata"]
    )]
    pub(super) no_export_traces: bool,
}
