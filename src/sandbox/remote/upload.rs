//! Uploads a bundle into one sandbox, which is the last resort for getting a program there.

use std::fs::File;
use std::io::{self, Read};

use flate2::read::GzDecoder;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::provider::Bundle;
use super::relay::FOLDER;
use super::remote_sandbox::RemoteSandbox;
use super::retrying_provider::RetryingProvider;
use super::temp_file::temp_file_error;
use crate::sandbox::Error;
use crate::util::digest::random_hex;

/// A bundle travels in pieces, each with a timeout of its own. An upload therefore fails only if it stops making progress,
/// and a retry repeats only one piece.
const PIECE: u64 = 8 << 20;
/// The megabytes that may be on their way at once. Each upload counts as at least `LIGHTEST` and at most `HEAVIEST`, so
/// between 2 and 32 run together.
const QUEUE_MB: u32 = 800;
const LIGHTEST_MB: u32 = 25;
const HEAVIEST_MB: u32 = 400;

/// Lets a few uploads run at a time. On a slow link, many at once would all end late, while their sandboxes cost money.
pub struct UploadQueue(Semaphore);

pub type Turn<'a> = SemaphorePermit<'a>;

impl UploadQueue {
    pub fn new() -> Self {
        Self(Semaphore::new(QUEUE_MB as usize))
    }

    pub async fn await_turn(&self, bytes: u64) -> Turn<'_> {
        self.0.acquire_many(weight(bytes)).await.expect("the queue is never closed")
    }

    pub fn turn_if_free(&self, bytes: u64) -> Option<Turn<'_>> {
        self.0.try_acquire_many(weight(bytes)).ok()
    }
}

fn weight(bytes: u64) -> u32 {
    (bytes >> 20).clamp(LIGHTEST_MB.into(), HEAVIEST_MB.into()) as u32
}

/// Uploads a bundle and unpacks it into `folder`. `gunzip` is the sandbox's command for decompressing, and without
/// one the bundle is sent uncompressed.
pub async fn upload(
    provider: &RetryingProvider,
    sandbox: &RemoteSandbox,
    bundle: &Bundle,
    folder: &str,
    gunzip: Option<&str>,
) -> Result<(), Error> {
    let file = File::open(&bundle.local).map_err(temp_file_error)?;
    let mut source: Box<dyn Read + Send> =
        if gunzip.is_some() { Box::new(file) } else { Box::new(GzDecoder::new(file)) };
    let prefix = format!("{FOLDER}/{}.", random_hex(16));
    for number in 0.. {
        let (mut file, piece) = provider.temp_file()?.into_parts();
        let cut = move || io::copy(&mut (&mut source).take(PIECE), &mut file).map(|size| (size, source));
        let size;
        (size, source) =
            tokio::task::spawn_blocking(cut).await.map_err(io::Error::other).flatten().map_err(temp_file_error)?;
        if size == 0 {
            break;
        }
        sandbox.upload(&piece, &format!("{prefix}{number:06}")).await?;
    }
    let script =
        r#"set -o pipefail; mkdir -p "$3" && cat "$2"* | $1 | tar -xpf - -C "$3"; code=$?; rm -f "$2"*; exit $code"#;
    sandbox.run_script("unpack files", script, &[gunzip.unwrap_or("cat"), &prefix, folder]).await
}
