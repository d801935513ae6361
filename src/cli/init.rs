//! `evalwright init`.

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use clap::Args;

use super::{Exit, Refusal, output};
use crate::diagnostic::Diagnostic;
use crate::text;

/// A task that is sound as it stands, so that an author starts from one that passes.
const TASK: [(&str, &str); 5] = [
    ("task.toml", include_str!("starter-task/task.toml")),
    ("instruction.md", include_str!("starter-task/instruction.md")),
    ("environment/Dockerfile", include_str!("starter-task/environment/Dockerfile")),
    ("solution/solve.sh", include_str!("starter-task/solution/solve.sh")),
    ("tests/test.sh", include_str!("starter-task/tests/test.sh")),
];

#[derive(Args)]
pub struct Init {
    /// The folder to make a task in
    #[arg(long, value_name = "DIR")]
    task: PathBuf,
}

impl Init {
    pub(super) fn run(&self) -> Result<Exit, Refusal> {
        let shown = text::path(&self.task);
        if let Some((file, _)) = TASK.iter().find(|(file, _)| self.task.join(file).symlink_metadata().is_ok()) {
            return Err(Diagnostic::error(format!("`{shown}` already has `{file}`; nothing was written")).into());
        }
        for (file, content) in TASK {
            let (path, mode) = (self.task.join(file), if file.ends_with(".sh") { 0o777 } else { 0o666 });
            let create = || {
                std::fs::File::options()
                    .write(true)
                    .create_new(true)
                    .mode(mode)
                    .open(&path)?
                    .write_all(content.as_bytes())
            };
            let written = std::fs::create_dir_all(path.with_file_name("")).and_then(|()| create());
            written.map_err(|error| Diagnostic::error(format!("cannot write `{}`: {error}", text::path(&path))))?;
        }
        output::result(&format!(
            "Made a task in `{0}`. Edit it, then prove it with `evalwright check --run {0}`.\n",
            text::one_line(&shown)
        ));
        Ok(Exit::Passed)
    }
}
