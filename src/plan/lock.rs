//! The lock file: what each remote dataset and image name stood for when it was first used.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::dataset::Located;
use crate::dataset::remote::{self, Fetcher, Pin, Source};
use crate::diagnostic::{Diagnostic, Source as Text};
use crate::text;
use crate::tree::Depth;

const FORMAT_VERSION: u32 = 1;
const HEADING: &str = "# Written by evalwright. Check it in; `evalwright lock --update` moves the pins.\n";

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// Adds the pins that are missing.
    Add,
    /// Refuses to.
    Locked,
    /// Looks up every pin anew.
    Update,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Pins {
    format_version: u32,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    datasets: BTreeMap<String, Pin>,
    /// Digests by name; `None` for an image that no registry has.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    images: BTreeMap<String, Option<String>>,
}

pub struct Lock {
    pub path: PathBuf,
    pub mode: Mode,
    fetcher: Fetcher,
    stored: Pins,
    /// What this process has looked up.
    found: Pins,
}

impl Lock {
    /// A file that does not exist has no pins. `notify` hears of downloads.
    pub fn open(path: &Path, mode: Mode, notify: fn(&str)) -> Result<Self, Diagnostic> {
        let fetcher = Fetcher::new(notify, mode != Mode::Update);
        Ok(Self { path: path.to_owned(), mode, fetcher, stored: read(path)?, found: Pins::default() })
    }

    fn pinned<'a, T>(&'a self, name: &str, part: fn(&Pins) -> &BTreeMap<String, T>) -> Option<&'a T> {
        part(&self.found).get(name).or(part(&self.stored).get(name).filter(|_| self.mode != Mode::Update))
    }

    pub fn refusal(&self, what: &str) -> Diagnostic {
        let error = Diagnostic::error(format!(
            "`{}` has no pin for {what}, and `--locked` forbids adding one",
            text::path(&self.path)
        ));
        error.hint("run `evalwright lock` with the same arguments, and check the file in")
    }

    /// The tasks of a remote dataset, as pinned.
    pub fn dataset(&mut self, source: &Source, depth: Depth) -> Result<Vec<Located>, Diagnostic> {
        let id = source.id();
        let mut pin = match self.pinned(&id, |pins| &pins.datasets) {
            Some(pin) => pin.clone(),
            None if self.mode == Mode::Locked => return Err(self.refusal(&format!("the dataset `{id}`"))),
            None => self.fetcher.resolve(source)?,
        };
        let tasks = self.fetcher.fetch(source, &pin)?;
        if depth == Depth::Content {
            let digest = remote::digest(&tasks)?;
            if let Some(pinned) = pin.digest.replace(digest.clone()).filter(|pinned| *pinned != digest) {
                let copy = tasks
                    .iter()
                    .find_map(|task| task.origin.as_ref())
                    .map(|origin| text::path(&origin.root))
                    .unwrap_or_default();
                let error = Diagnostic::error(format!(
                    "the tasks of `{id}` have the digest {digest}, and the pin says {pinned}"
                ));
                return Err(error.hint(format!("if the download in `{copy}` was edited, delete it; if the lock file was, run `evalwright lock --update`")));
            }
        }
        self.found.datasets.insert(id, pin);
        Ok(tasks)
    }

    /// `None` if it has no entry; `Some(None)` if it is known to have no digest.
    pub fn image(&self, name: &str) -> Option<Option<&str>> {
        self.pinned(name, |pins| &pins.images).map(Option::as_deref)
    }

    pub fn pin_image(&mut self, name: &str, digest: Option<String>) {
        self.found.images.insert(name.to_owned(), digest);
    }

    /// A line for each pin that [`Lock::save`] would add or move.
    pub fn changes(&self) -> Vec<String> {
        let commits = |pin: &Pin| {
            let commits = pin.git.iter().map(|part| part.commit.chars().take(10).collect()).collect();
            if pin.git.is_empty() { pin.digest.clone().unwrap_or_default() } else { text::some_of(commits, 3) }
        };
        let digest =
            |digest: &Option<String>| digest.clone().unwrap_or_else(|| "no digest, as no registry has it".into());
        [
            changed("dataset", &self.stored.datasets, &self.found.datasets, commits),
            changed("image", &self.stored.images, &self.found.images, digest),
        ]
        .concat()
    }

    /// Keeps the file's other pins, which other variables or steps may need.
    pub fn save(&self) -> Result<(), Diagnostic> {
        if self.changes().is_empty() {
            return Ok(());
        }
        let unwritable =
            |error: io::Error| Diagnostic::error(format!("cannot write `{}`: {error}", text::path(&self.path)));
        let folder = self.path.parent().unwrap_or(Path::new("."));
        // Two runs may add pins at once.
        let guard = std::fs::File::open(folder).map_err(unwritable)?;
        let _ = guard.lock();
        let mut pins = read(&self.path)?;
        pins.format_version = FORMAT_VERSION;
        pins.datasets.extend(self.found.datasets.clone());
        pins.images.extend(self.found.images.clone());
        let text = serde_yaml::to_string(&pins).expect("pins are only text");
        crate::files::write_aside(&self.path, |file| write!(file, "{HEADING}{text}")).map_err(unwritable)
    }
}

fn changed<T: PartialEq>(
    kind: &str,
    old: &BTreeMap<String, T>,
    new: &BTreeMap<String, T>,
    show: impl Fn(&T) -> String,
) -> Vec<String> {
    let line = |(name, pin): (&String, &T)| match old.get(name) {
        Some(old) if old == pin => None,
        Some(old) => Some(format!("{kind} `{name}`: {} -> {}", show(old), show(pin))),
        None => Some(format!("{kind} `{name}`: {}", show(pin))),
    };
    new.iter().filter_map(line).collect()
}

fn read(path: &Path) -> Result<Pins, Diagnostic> {
    if !path.exists() {
        return Ok(Pins::default());
    }
    let source = Text::read(path)?;
    let damaged = |error| {
        crate::yaml::invalid(&source, "lock file", &error).hint("mend it, or delete it and run `evalwright lock`")
    };
    // The version first: a newer file may not parse at all.
    let loose: serde_yaml::Value = serde_yaml::from_str(&source.text).map_err(damaged)?;
    match loose["format_version"].as_u64().filter(|found| *found > FORMAT_VERSION.into()) {
        Some(found) => {
            let message = format!(
                "`{}` has format version {found}, and this evalwright reads up to {FORMAT_VERSION}; upgrade evalwright",
                text::path(path)
            );
            Err(Diagnostic::error(message).in_file(path))
        }
        None => serde_yaml::from_str(&source.text).map_err(damaged),
    }
}
