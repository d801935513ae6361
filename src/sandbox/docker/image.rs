//! Builds and pulls images, each distinct one once.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use bollard::errors::Error as ApiError;
use bollard::query_parameters::{BuildImageOptionsBuilder, CreateImageOptionsBuilder};
use futures_util::{StreamExt, TryStreamExt};
use tokio::sync::OnceCell;
use tokio_util::io::ReaderStream;

use super::container::CHUNK;
use super::{cause, failure, status};
use crate::digest::Digest;
use crate::sandbox::archive::{Archive, Scripts};
use crate::sandbox::{Error, Image, ImageSource};
use crate::text;
use crate::tree::Tree;

/// How much of a build's output is held for its error message.
const LOG_TAIL: usize = 16 << 10;

/// An image, or an error that will not pass, so that a broken Dockerfile is built once too.
type Slot = OnceCell<Result<Image, Error>>;

/// By name.
#[derive(Default)]
pub struct Images(Mutex<HashMap<String, Arc<Slot>>>);

impl Images {
    pub async fn get(
        &self,
        api: &bollard::Docker,
        source: &ImageSource,
        platform: Option<&str>,
    ) -> Result<Image, Error> {
        let name = match source {
            ImageSource::Ready(name) => name.clone(),
            // Named by content, so that later runs and other checkouts find it.
            ImageSource::Build { context, .. } => {
                format!("evalwright-task:{}", Digest::of_json(&(context.digest, platform)).short(32))
            }
        };
        let slot = self.0.lock().expect("no panic can happen under this lock").entry(name.clone()).or_default().clone();
        let make = async || match find_or_make(api, &name, source, platform).await {
            Err(error) if error.may_pass => Err(error),
            settled => Ok(settled),
        };
        slot.get_or_try_init(make).await?.clone()
    }
}

async fn find_or_make(
    api: &bollard::Docker,
    name: &str,
    source: &ImageSource,
    platform: Option<&str>,
) -> Result<Image, Error> {
    if let Some(image) = find(api, name, platform).await? {
        return Ok(image);
    }
    match source {
        ImageSource::Ready(_) => pull(api, name, platform).await?,
        ImageSource::Build { context, .. } => build(api, name, context, platform).await?,
    }
    let missing = || Error::lasting(format!("Docker has no image `{name}` for {}", platform.unwrap_or("its platform")));
    find(api, name, platform).await?.ok_or_else(missing)
}

async fn find(api: &bollard::Docker, name: &str, platform: Option<&str>) -> Result<Option<Image>, Error> {
    let found = match api.inspect_image(name).await {
        Err(error) if status(&error) == Some(404) => return Ok(None),
        found => found.map_err(|error| failure(&format!("look up the image `{name}`"), error))?,
    };
    if platform.is_some_and(|platform| platform.split('/').nth(1) != found.architecture.as_deref()) {
        return Ok(None);
    }
    let config = found.config.unwrap_or_default();
    Ok(Some(Image {
        id: found.id,
        workdir: config.working_dir.filter(|workdir| !workdir.is_empty()),
        has_entrypoint: config.entrypoint.is_some_and(|entrypoint| !entrypoint.is_empty()),
    }))
}

async fn pull(api: &bollard::Docker, name: &str, platform: Option<&str>) -> Result<(), Error> {
    // Without a tag the daemon would pull every tag.
    let has_version = name.rsplit('/').next().is_some_and(|last| last.contains([':', '@']));
    let reference = if has_version { name.to_owned() } else { format!("{name}:latest") };
    let options =
        CreateImageOptionsBuilder::new().from_image(&reference).platform(platform.unwrap_or_default()).build();
    let pulled = api.create_image(Some(options), None, None).try_for_each(async |_| Ok(())).await;
    pulled.map_err(|error| Error {
        may_pass: !matches!(status(&error), Some(400..=404)),
        message: format!("Docker could not pull `{name}`: {}", cause(&error)),
    })
}

async fn build(api: &bollard::Docker, name: &str, context: &Arc<Tree>, platform: Option<&str>) -> Result<(), Error> {
    let mut archive = Archive::default();
    archive.tree(context, "/", Scripts::AsTheyAre);
    let body = bollard::body_try_stream(ReaderStream::with_capacity(archive.pack().await?, CHUNK));
    let options = BuildImageOptionsBuilder::new().dockerfile("Dockerfile").t(name).rm(true).forcerm(true);
    let mut progress = api.build_image(options.platform(platform.unwrap_or_default()).build(), None, Some(body));
    let mut log = String::new();
    while let Some(step) = progress.next().await {
        match step {
            Ok(step) => {
                log.push_str(&step.stream.unwrap_or_default());
                log.drain(..log.floor_char_boundary(log.len().saturating_sub(LOG_TAIL)));
            }
            Err(error @ (ApiError::DockerStreamError { .. } | ApiError::DockerResponseServerError { .. })) => {
                let message = format!("the image did not build: {}\n{}", cause(&error), text::last_lines(&log, 15));
                return Err(Error { may_pass: may_pass(&message), message: message.trim_end().to_owned() });
            }
            Err(error) => return Err(failure("build the image", error)),
        }
    }
    Ok(())
}

/// A build that failed on a download may pass next time. Any other will fail again.
fn may_pass(message: &str) -> bool {
    const SIGNS: [&str; 13] = [
        // The classic builder's own fault, after a `COPY` that changes nothing.
        "layer does not exist",
        "timeout",
        "timed out",
        "temporary failure",
        "could not resolve",
        "failed to fetch",
        "connection reset",
        "connection refused",
        "dial tcp",
        "unexpected eof",
        "toomanyrequests",
        "bad gateway",
        "service unavailable",
    ];
    let message = message.to_lowercase();
    SIGNS.iter().any(|sign| message.contains(sign))
}
