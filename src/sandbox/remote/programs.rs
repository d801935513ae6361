//! Gets the agent's build, and the tunnel's copy of evalwright, into remote sandboxes with as little as possible sent
//! from this machine. Each program takes the first of these ways that works:
//!
//! 1. The service stores it once, and gives it to each sandbox.
//! 2. The sandbox downloads it from where it is published.
//! 3. It is uploaded to each sandbox. The trial waits for its turn before it has a sandbox.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use tokio::sync::OnceCell;

use super::bundle::{self, Content, END_MARKER};
use super::download::Downloader;
use super::provider::{Bundle, StoredBundle};
use super::remote_sandbox::RemoteSandbox;
use super::retrying_provider::RetryingProvider;
use super::upload::{self, Turn, UploadQueue};
use crate::model::published_file::PublishedFile;
use crate::sandbox::{Error, Notices, build_log};
use crate::util::parallel::lock;
use crate::util::text;

/// A program that a sandbox needs.
pub struct Program {
    /// What messages call it.
    pub name: &'static str,
    pub content: Content,
    pub folder: &'static str,
    /// Set if the sandbox has a network on which it could download the program.
    pub published: Option<Arc<PublishedFile>>,
}

/// What all of a backend's sandboxes share in getting their programs.
pub struct Programs {
    provider: Arc<RetryingProvider>,
    notices: Notices,
    packed: Mutex<HashMap<Content, Arc<OnceCell<Bundle>>>>,
    /// The service's id for each bundle, by the bundle's hash. It is `None` if storing failed.
    stored: Mutex<HashMap<String, Arc<OnceCell<Option<String>>>>>,
    downloader: Downloader,
    queue: UploadQueue,
    /// The images, each with a bundle's hash, whose last sandbox needed an upload.
    uploaded_last: Mutex<HashSet<(String, String)>>,
    /// The hashes of the bundles whose upload the user has been told of.
    reported: Mutex<HashSet<String>>,
}

/// The programs for one sandbox.
pub struct Delivery<'a> {
    shared: &'a Programs,
    items: Vec<Item>,
    turn: Option<Turn<'a>>,
}

struct Item {
    program: Program,
    bundle: Bundle,
    stored: Option<StoredBundle>,
    /// Whether the trial's turn in the queue must cover this program.
    expects_upload: bool,
}

#[derive(PartialEq)]
pub enum Delivered {
    All,
    /// An upload has turned out to be needed while the queue is full. The sandbox must not be kept waiting.
    NeedsTurn,
}

impl Programs {
    pub fn new(provider: Arc<RetryingProvider>, notices: Notices) -> Self {
        Self {
            provider,
            notices,
            packed: Mutex::default(),
            stored: Mutex::default(),
            downloader: Downloader::default(),
            queue: UploadQueue::new(),
            uploaded_last: Mutex::default(),
            reported: Mutex::default(),
        }
    }

    /// Packs the programs and, with `can_store`, stores them with the service. Each is done only once.
    pub async fn prepare(&self, programs: Vec<Program>, can_store: bool) -> Result<Delivery<'_>, Error> {
        let mut items = Vec::new();
        for program in programs {
            let slot = lock(&self.packed).entry(program.content.clone()).or_default().clone();
            let bundle = slot.get_or_try_init(|| bundle::packed(&program.content)).await?.clone();
            let stored = if can_store { self.store(&program, &bundle).await } else { None };
            items.push(Item { program, bundle, stored, expects_upload: false });
        }
        Ok(Delivery { shared: self, items, turn: None })
    }

    async fn store(&self, program: &Program, bundle: &Bundle) -> Option<StoredBundle> {
        let slot = lock(&self.stored).entry(bundle.sha256.clone()).or_default().clone();
        if !slot.initialized() {
            build_log::set_progress(&format!(
                "storing {} ({}) with the service",
                program.name,
                text::bytes(bundle.size)
            ));
        }
        let store = || async {
            let stored = self.provider.store(bundle).await;
            stored
                .inspect_err(|error| {
                    self.notices.send(format!("{} must reach each sandbox separately: {error}", program.name))
                })
                .ok()
        };
        let id = slot.get_or_init(store).await.clone()?;
        let archive = format!("/.evalwright-bundles/{}/{}", bundle.sha256, bundle::FILE);
        Some(StoredBundle { id, bundle: bundle.clone(), folder: program.folder.to_owned(), archive })
    }

    /// Gets a program into the sandbox without an upload, or returns why that is impossible.
    async fn fetch(&self, sandbox: &RemoteSandbox, item: &Item, gunzip: Option<&str>) -> Result<(), Error> {
        let folder = item.program.folder;
        let mut result = Err(Error::permanent("the service does not store it, and the sandbox cannot download it"));
        if let Some(stored) = &item.stored {
            let script = r#"[[ -e $1/$2 ]] && exit
                [[ $4 ]] || { echo "the image has no gzip or python3" >&2; exit 1; }
                set -o pipefail; mkdir -p "$1" && $4 <"$3" | tar -xpf - -C "$1""#;
            let arguments = [folder, END_MARKER, &stored.archive, gunzip.unwrap_or_default()];
            result = sandbox.run_script("unpack the stored copy", script, &arguments).await;
        }
        match &item.program.published {
            Some(file) if result.is_err() => self.downloader.download(sandbox, file, folder).await,
            _ => result,
        }
    }

    fn report_upload(&self, item: &Item, reason: &Error) {
        if lock(&self.reported).insert(item.bundle.sha256.clone()) {
            let size = text::bytes(item.bundle.size);
            let name = item.program.name;
            self.notices.send(format!("{name} ({size}) is uploaded to each sandbox, a few at a time: {reason}"));
        }
    }
}

impl Delivery<'_> {
    pub fn stored(&self) -> Vec<StoredBundle> {
        self.items.iter().filter_map(|item| item.stored.clone()).collect()
    }

    /// Returns the most disk space that the programs take in the sandbox.
    pub fn disk_mb(&self) -> u64 {
        let bytes = |item: &Item| item.bundle.unpacked_size + if item.stored.is_some() { 0 } else { item.bundle.size };
        self.items.iter().map(bytes).sum::<u64>().div_ceil(1 << 20)
    }

    /// Returns how many bytes are expected to be uploaded.
    pub fn upload_size(&self) -> u64 {
        self.items.iter().filter(|item| item.expects_upload).map(|item| item.bundle.size).sum()
    }

    /// Waits for a turn in the queue, if a sandbox of this image is likely to need an upload.
    pub async fn await_turn(&mut self, image: &str) {
        for item in &mut self.items {
            let can_download = match &item.program.published {
                Some(file) if item.stored.is_none() => self.shared.downloader.url(file).await.is_ok(),
                _ => false,
            };
            let failed_before = lock(&self.shared.uploaded_last).contains(&(image.into(), item.bundle.sha256.clone()));
            item.expects_upload |= failed_before || (item.stored.is_none() && !can_download);
        }
        self.turn = None;
        if self.upload_size() > 0 {
            tracing::debug!("waiting for a turn to upload {}", text::bytes(self.upload_size()));
            self.turn = Some(self.shared.queue.await_turn(self.upload_size()).await);
        }
    }

    /// Lets the uploads go ahead without a turn.
    pub fn skip_queue(&mut self) {
        self.items.iter_mut().for_each(|item| item.expects_upload = true);
    }

    /// Puts each program into its folder, and gives up the turn.
    pub async fn deliver(
        &mut self,
        sandbox: &RemoteSandbox,
        image: &str,
        gunzip: Option<&str>,
    ) -> Result<Delivered, Error> {
        let shared = self.shared;
        let mut _turn = self.turn.take();
        for item in &mut self.items {
            let image_and_bundle = (image.to_owned(), item.bundle.sha256.clone());
            let Err(reason) = shared.fetch(sandbox, item, gunzip).await else {
                lock(&shared.uploaded_last).remove(&image_and_bundle);
                continue;
            };
            lock(&shared.uploaded_last).insert(image_and_bundle);
            shared.report_upload(item, &reason);
            if !item.expects_upload {
                item.expects_upload = true;
                let Some(turn) = shared.queue.turn_if_free(item.bundle.size) else { return Ok(Delivered::NeedsTurn) };
                _turn = Some(turn);
            }
            upload::upload(&shared.provider, sandbox, &item.bundle, item.program.folder, gunzip).await?;
        }
        Ok(Delivered::All)
    }
}
