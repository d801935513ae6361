//! Brings `/logs` out of the sandbox. All of it is untrusted: only plain files are written, under names
//! that stay in the trial's folder, redacted and within limits.

use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use tokio_util::io::SyncIoBridge;

use super::Failure;
use super::reward::{self, Found, RewardFiles};
use crate::log::{Log, OUTPUT_LIMIT};
use crate::sandbox::{self, Sandbox};
use crate::secret::Redactor;
use crate::text;

pub const TEST_LOG: &str = "verifier/test-stdout.txt";
const REWARD_JSON: &str = "verifier/reward.json";
const REWARD_TXT: &str = "verifier/reward.txt";
/// Kept whatever else fills the limits.
const ESSENTIAL: [&str; 3] = [REWARD_JSON, REWARD_TXT, TEST_LOG];

const FILE_LIMIT: u64 = 64 << 20;
const TRIAL_LIMIT: u64 = 256 << 20;
const MAX_FILES: usize = 10_000;
/// A file's end is reached only by reading all of it, so there is a limit to reading too.
const TRANSFER_LIMIT: u64 = 2 << 30;

#[derive(Default)]
pub struct Collected {
    pub rewards: RewardFiles,
    pub warnings: Vec<String>,
}

pub async fn collect(sandbox: &dyn Sandbox, folder: &Path, redactor: &Redactor) -> Result<Collected, Failure> {
    let mut collector = Collector {
        folder: folder.to_owned(),
        redactor: redactor.clone(),
        rewards: RewardFiles::default(),
        stored_bytes: 0,
        stored_files: 0,
        cut: Vec::new(),
        left_out: Vec::new(),
        gave_up: false,
    };
    collector = collector.fetch(sandbox, "/logs".into()).await?;
    if collector.gave_up {
        for file in ESSENTIAL {
            collector = collector.fetch(sandbox, Path::new("/logs").join(file)).await?;
        }
    }
    let warn =
        |files: Vec<String>, what: &str| (!files.is_empty()).then(|| format!("{what}: {}", text::some_of(files, 5)));
    let warnings = [
        warn(collector.cut, "cut in the middle for its size"),
        warn(collector.left_out, "not kept, being no plain file or past the limits"),
        collector.gave_up.then(|| "`/logs` is too large to read to its end".to_owned()),
    ];
    Ok(Collected { rewards: collector.rewards, warnings: warnings.into_iter().flatten().collect() })
}

struct Collector {
    folder: PathBuf,
    redactor: Redactor,
    rewards: RewardFiles,
    stored_bytes: u64,
    stored_files: usize,
    cut: Vec<String>,
    left_out: Vec<String>,
    gave_up: bool,
}

fn broken(error: io::Error) -> Failure {
    sandbox::Error::passing(format!("the sandbox's logs could not be read: {error}")).into()
}

impl Collector {
    async fn fetch(mut self, sandbox: &dyn Sandbox, path: PathBuf) -> Result<Self, Failure> {
        let Some(archive) = sandbox.get(&path.to_string_lossy()).await? else { return Ok(self) };
        let archive = io::BufReader::with_capacity(64 << 10, SyncIoBridge::new(archive));
        let unpack = move || self.unpack(archive, path.parent().unwrap_or(&path)).map(|()| self);
        tokio::task::spawn_blocking(unpack).await.map_err(|error| broken(error.into()))?
    }

    fn unpack(&mut self, archive: impl Read, above: &Path) -> Result<(), Failure> {
        let mut archive = tar::Archive::new(archive);
        let mut transferred = 0u64;
        for (number, entry) in archive.entries().map_err(broken)?.enumerate() {
            let entry = entry.map_err(broken)?;
            let (size, kind) = (entry.size(), entry.header().entry_type());
            let path = above.join(self.redactor.text(&String::from_utf8_lossy(&entry.path_bytes())));
            let Ok(name) = path.strip_prefix("/logs") else { continue };
            let is_reward = [REWARD_JSON, REWARD_TXT].iter().any(|reward| name == Path::new(reward));
            transferred = transferred.saturating_add(size);
            if is_reward {
                self.reward(name, size, kind.is_file().then_some(entry))?;
            } else if kind.is_file() && transferred <= TRANSFER_LIMIT {
                self.store(name, size, entry)?;
            } else if !kind.is_dir() {
                self.left_out.push(format!("`{}`", name.display()));
            }
            if transferred > TRANSFER_LIMIT || number > 10 * MAX_FILES {
                self.gave_up = true;
                break;
            }
        }
        Ok(())
    }

    fn reward(&mut self, name: &Path, size: u64, file: Option<impl Read>) -> Result<(), Failure> {
        let found = match file {
            None => Found::NotAFile,
            Some(_) if size > reward::MAX_BYTES => Found::TooLong,
            Some(mut file) => {
                let mut bytes = vec![0; size as usize];
                file.read_exact(&mut bytes).map_err(broken)?;
                self.store(name, size, &bytes[..])?;
                // Read as written: a secret as short as `1` must not change a score.
                Found::File(bytes)
            }
        };
        *if name == Path::new(REWARD_JSON) { &mut self.rewards.json } else { &mut self.rewards.txt } = Some(found);
        Ok(())
    }

    /// `name` is relative to `/logs`.
    fn store(&mut self, name: &Path, size: u64, mut content: impl Read) -> Result<(), Failure> {
        let Some(path) = self.destination(name) else { return Ok(()) };
        let limit = if name == Path::new(TEST_LOG) { OUTPUT_LIMIT } else { FILE_LIMIT };
        let fits = self.stored_bytes + size.min(limit) <= TRIAL_LIMIT && self.stored_files < MAX_FILES;
        let is_essential = ESSENTIAL.iter().any(|essential| name == Path::new(essential));
        let create = || {
            std::fs::create_dir_all(path.parent().unwrap_or(&path))
                .and_then(|()| Log::create(&path, limit, &self.redactor))
        };
        let mut log = match (fits || is_essential).then(create) {
            Some(Ok(log)) => log,
            // Only a fault of the host is a failure; a name that it cannot take is the agent's doing.
            Some(Err(error)) if !is_bad_name(&error) => return Err(error.into()),
            Some(Err(_)) if is_essential => return Ok(()),
            _ => {
                self.left_out.push(format!("`{}`", name.display()));
                return Ok(());
            }
        };
        let mut buffer = vec![0; size.min(64 << 10) as usize];
        while let count @ 1.. = content.read(&mut buffer).map_err(broken)? {
            log.push(&buffer[..count]);
        }
        if log.finish()? > 0 {
            self.cut.push(format!("`{}`", name.display()));
        }
        self.stored_bytes += size.min(limit);
        self.stored_files += 1;
        Ok(())
    }

    /// Where Harbor would put it.
    fn destination(&self, name: &Path) -> Option<PathBuf> {
        if !name.components().all(|part| matches!(part, Component::Normal(_))) {
            return None;
        }
        match name.iter().next()?.to_str()? {
            "agent" | "verifier" => Some(self.folder.join(name)),
            "artifacts" => Some(self.folder.join("artifacts/logs").join(name)),
            _ => None,
        }
    }
}

fn is_bad_name(error: &io::Error) -> bool {
    use io::ErrorKind::{AlreadyExists, InvalidFilename, InvalidInput, IsADirectory, NotADirectory};
    matches!(error.kind(), AlreadyExists | InvalidFilename | InvalidInput | IsADirectory | NotADirectory)
}
