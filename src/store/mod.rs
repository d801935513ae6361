//! Saves and finds trials and runs as plain files. `docs/store.md` gives the layout.
//!
//! Every record is written to a temporary path and renamed into place, so a reader never sees half of a record.

pub mod aliases;
mod checksum;
pub mod history;
pub mod live;
mod lock;
pub mod origins;
pub mod past;
pub mod remote;
mod runs;
pub mod scores;
mod scratch;
pub mod snapshots;
mod summaries;
#[cfg(test)]
mod tests;
mod timings;
mod trials;
pub mod upkeep;
mod verify;
mod withdrawals;

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use rustix::fs::{Dir, Mode, OFlags};
use rustix::io::Errno;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::model::withdrawals::Withdrawals;
use crate::util::digest::random_hex;
use crate::util::input::{self, Limit};
use crate::util::{files, git, text};
pub use lock::Lock;
pub use remote::{Remote, RunFilter};
pub use runs::Index;
pub use scratch::Scratch;

/// The format version that this program writes, which is also the newest that it reads.
pub const FORMAT_VERSION: u32 = 1;
/// How a record of version 1 starts, as evalwright writes it. Such a record is not parsed again to find its version.
const VERSION_1_START: &[u8] = b"{\n  \"format_version\": 1,";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} `{}`: {source}", text::path(path))]
    Io { action: &'static str, path: PathBuf, source: io::Error },
    #[error("`{}` is damaged: {reason}", text::path(path))]
    Damaged { path: PathBuf, reason: String },
    #[error(
        "`{}` has format version {found}, and this evalwright reads up to {FORMAT_VERSION}; upgrade evalwright",
        text::path(path)
    )]
    Newer { path: PathBuf, found: u32 },
    #[error(
        "`{}` has no `store.json` but a `{name}/` of its own, which a store would prune; name another folder",
        text::path(path)
    )]
    Foreign { path: PathBuf, name: &'static str },
}

/// The store's own subfolders. Pruning may remove anything in them.
const FOLDERS: [&str; 7] = ["aliases", "runs", "scores", "snapshots", "tmp", "trees", "trials"];

/// The mode that keeps other users out of a new store, which holds transcripts and the files that agents left.
const PRIVATE_MODE: u32 = 0o700;
const SETGID: u32 = 0o2000;
const GROUP_WRITE: u32 = 0o020;

fn failed(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::Io { action, path: path.to_owned(), source }
}

#[derive(Clone)]
pub struct Store {
    root: PathBuf,
    remote: Option<Arc<Remote>>,
    /// The withdrawn trials, once they have been read.
    withdrawals: Arc<Mutex<Option<Arc<Withdrawals>>>>,
}

/// The field that every record has.
#[derive(Serialize, Deserialize)]
struct Versioned {
    format_version: u32,
}

impl Store {
    /// Opens the store at `chosen`, or else `.evalwright` at the git root or in the working directory. Nothing is
    /// written until [`Store::create`] is called.
    pub fn open(chosen: Option<&Path>, remote: Option<Remote>) -> Result<Self, Error> {
        let here = std::env::current_dir().map_err(failed("find", Path::new(".")))?;
        let root = match chosen {
            Some(path) => here.join(path),
            None => git::root(&here).unwrap_or(here).join(".evalwright"),
        };
        // Look for the folders before the marker. Another process may be creating the store, and writes the marker
        // first.
        let existing_folder = FOLDERS.into_iter().find(|name| root.join(name).exists());
        let marker = read_record::<Versioned>(&root.join("store.json"))?;
        if marker.is_none()
            && let Some(name) = existing_folder
        {
            return Err(Error::Foreign { path: root, name });
        }
        Ok(Self { root, remote: remote.map(Into::into), withdrawals: Arc::default() })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Returns the path of the lock file for runs that are defined by flags, and so have no pipeline file.
    pub fn lock_file(&self) -> PathBuf {
        self.root.join("flags.lock")
    }

    /// Creates the store's folder, marker and `.gitignore`, unless the store exists.
    pub fn create(&self) -> Result<(), Error> {
        let marker = self.root.join("store.json");
        if marker.exists() {
            return Ok(());
        }
        // If the folder already holds the user's files, `.gitignore` and the private mode must apply only to the
        // store's files.
        let is_new = self.root.read_dir().map_or(true, |mut entries| entries.next().is_none());
        fs::create_dir_all(&self.root).map_err(failed("write", &self.root))?;
        let mode = self.root.metadata().map_err(failed("read", &self.root))?.mode();
        // A group-writable folder with the setgid bit was set up for a team, so its permissions are left alone.
        let is_shared_by_team = mode & SETGID != 0 && mode & GROUP_WRITE != 0;
        let mut needs_private_subfolders = !is_shared_by_team;
        if is_new && !is_shared_by_team {
            needs_private_subfolders = fs::set_permissions(&self.root, Permissions::from_mode(PRIVATE_MODE)).is_err();
        }
        let ignore = self.root.join(".gitignore");
        if !ignore.exists() {
            let ours = FOLDERS.map(|name| format!("/{name}/\n")).concat();
            let rules =
                if is_new { "*\n".to_owned() } else { format!("/.gitignore\n/store.json\n/flags.lock\n{ours}") };
            write_atomically(&ignore, |file| file.write_all(rules.as_bytes()))?;
        }
        write_record(&marker, &Versioned { format_version: FORMAT_VERSION })?;
        if needs_private_subfolders {
            for folder in FOLDERS.map(|name| self.root.join(name)) {
                DirBuilder::new()
                    .recursive(true)
                    .mode(PRIVATE_MODE)
                    .create(&folder)
                    .map_err(failed("write", &folder))?;
            }
        }
        Ok(())
    }

    /// Removes a folder or file, if it exists. It is renamed away first, so that no reader finds half of it.
    pub fn discard(&self, folder: &Path) -> Result<(), Error> {
        if folder.symlink_metadata().is_err() {
            return Ok(());
        }
        let trash = self.root.join("tmp/pulled").join(random_hex(16));
        move_into_place(folder, &trash).map_err(failed("remove", folder))?;
        fs::remove_dir_all(&trash).or_else(|_| fs::remove_file(&trash)).map_err(failed("remove", &trash))
    }
}

/// Renames `source` to `destination`, and creates the destination's parent if it is missing.
fn move_into_place(source: &Path, destination: &Path) -> io::Result<()> {
    fs::create_dir_all(destination.parent().unwrap_or(destination))?;
    fs::rename(source, destination)
}

/// Reads a versioned JSON record. Returns `None` if the file does not exist.
fn read_record<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Error> {
    match input::bytes(path, Limit::RECORD) {
        Ok(bytes) => parse_record(&bytes, path).map(Some),
        Err(input::Error::Io(error)) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(unreadable(path, "it", error)),
    }
}

/// Converts a read error. `part` names the file or one of its lines, and becomes the subject of the message.
fn unreadable(path: &Path, part: &str, error: input::Error) -> Error {
    match error {
        input::Error::Io(error) => failed("read", path)(error),
        error => Error::Damaged { path: path.to_owned(), reason: format!("{part} {error}") },
    }
}

fn parse_record<T: DeserializeOwned>(bytes: &[u8], path: &Path) -> Result<T, Error> {
    let damaged = |error: serde_json::Error| Error::Damaged { path: path.to_owned(), reason: error.to_string() };
    let parsed = serde_json::from_slice(bytes);
    if parsed.is_ok() && bytes.starts_with(VERSION_1_START) {
        return parsed.map_err(damaged);
    }
    // A newer version is reported before any damage, because a newer record may not parse at all.
    match serde_json::from_slice::<Versioned>(bytes).map_err(damaged)?.format_version {
        found if found > FORMAT_VERSION => Err(Error::Newer { path: path.to_owned(), found }),
        _ => parsed.map_err(damaged),
    }
}

fn write_record(path: &Path, record: &impl Serialize) -> Result<(), Error> {
    write_atomically(path, |file| write_json(file, record))
}

fn write_json(out: &mut dyn Write, record: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer_pretty(&mut *out, record)?;
    out.write_all(b"\n")
}

fn write_atomically(path: &Path, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Error> {
    files::write_atomically(path, fill).map_err(failed("write", path))
}

/// Returns the names in a folder, except hidden names. A missing folder counts as empty.
fn list(folder: &Path) -> Result<Vec<String>, Error> {
    // The standard library's listing makes one more call and a 32 kB buffer, and a cached run lists a folder per trial.
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let unlisted = |error: Errno| failed("list", folder)(error.into());
    let entries = match rustix::fs::open(folder, flags, Mode::empty()).and_then(Dir::new) {
        Err(Errno::NOENT | Errno::NOTDIR) => return Ok(Vec::new()),
        entries => entries.map_err(unlisted)?,
    };
    let mut names = Vec::new();
    for entry in entries {
        let entry = entry.map_err(unlisted)?;
        let name = entry.file_name().to_string_lossy();
        if !name.starts_with('.') {
            names.push(name.into_owned());
        }
    }
    Ok(names)
}
