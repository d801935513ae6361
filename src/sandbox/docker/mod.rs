//! The `docker` sandbox: a container for each trial. Files travel through the daemon's API and nothing
//! is mounted, so the daemon may be on another machine.

mod container;
mod image;

use std::collections::HashMap;
use std::time::Duration;

use async_trait::async_trait;
use bollard::errors::Error as ApiError;
use bollard::models::{ContainerCreateBody, HostConfig};
use bollard::query_parameters::{CreateContainerOptionsBuilder, ListContainersOptionsBuilder};
use tokio::sync::OnceCell;

use super::{Backend, Error, Image, ImageSource, Needs, Owner, Sandbox, Started, architecture};
use crate::digest::random_hex;
use container::Container;

const RUN_LABEL: &str = "evalwright.run";
const INVOCATION_LABEL: &str = "evalwright.invocation";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// How long the daemon may stay silent, as it does while it takes in a large upload.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Docker {
    host: Option<String>,
    platform: Option<String>,
    owner: Owner,
    daemon: OnceCell<Daemon>,
    images: image::Images,
}

struct Daemon {
    api: bollard::Docker,
    cpus: f64,
    architecture: String,
}

impl Docker {
    pub fn new(host: Option<String>, platform: Option<String>, owner: Owner) -> Self {
        Self { host, platform, owner, daemon: OnceCell::new(), images: image::Images::default() }
    }

    async fn daemon(&self) -> Result<&Daemon, Error> {
        self.daemon.get_or_try_init(|| connect(self.host.as_deref())).await
    }

    fn container_body(
        &self,
        image: &Image,
        needs: &Needs,
        env: &[(String, String)],
        cpus: Option<f64>,
    ) -> ContainerCreateBody {
        let memory = needs.memory_mb.map(|megabytes| (megabytes << 20) as i64);
        let labels = [(RUN_LABEL, &self.owner.run_id), (INVOCATION_LABEL, &self.owner.invocation)];
        ContainerCreateBody {
            image: image.id.clone(),
            // The image's entrypoint is kept. As process 1, `sleep` ignores an agent's `pkill`.
            cmd: Some(["sh", "-c", "exec sleep infinity"].map(String::from).into()),
            env: Some(container::assignments(env)),
            // This makes the folder, but an entrypoint must start where its image says.
            working_dir: needs.workdir.clone().filter(|_| !image.has_entrypoint),
            labels: Some(labels.into_iter().map(|(name, value)| (name.to_owned(), value.clone())).collect()),
            host_config: Some(HostConfig {
                nano_cpus: cpus.map(|cpus| (cpus * 1e9) as i64),
                memory,
                memory_swap: memory,
                network_mode: (needs.network == Some(false)).then(|| "none".to_owned()),
                ..HostConfig::default()
            }),
            ..ContainerCreateBody::default()
        }
    }
}

#[async_trait]
impl Backend for Docker {
    async fn check(&self) -> Result<(), Error> {
        let theirs = &self.daemon().await?.architecture;
        if self.platform.is_none() && theirs != architecture(std::env::consts::ARCH) {
            return Err(Error::lasting(format!(
                "the Docker daemon's platform is not this machine's; set `platform: linux/{theirs}` on the sandbox, since it is part of each trial's key"
            )));
        }
        Ok(())
    }

    async fn prepare(&self, source: &ImageSource) -> Result<Image, Error> {
        self.images.get(&self.daemon().await?.api, source, self.platform.as_deref()).await
    }

    async fn start(&self, image: &Image, needs: &Needs, env: &[(String, String)]) -> Result<Started, Error> {
        let daemon = self.daemon().await?;
        let cpus = needs.cpus.map(|cpus| cpus.min(daemon.cpus));
        let mut warnings: Vec<_> = super::capped_cpus(needs, daemon.cpus).into_iter().collect();
        // Named by us, so that it can be removed even if the reply is lost.
        let container =
            Container::new(daemon.api.clone(), format!("evalwright-{}", random_hex(12)), needs.workdir.clone());
        let started = async {
            let options = CreateContainerOptionsBuilder::new()
                .name(&container.name)
                .platform(self.platform.as_deref().unwrap_or_default());
            let created = daemon
                .api
                .create_container(Some(options.build()), self.container_body(image, needs, env, cpus))
                .await?;
            warnings.extend(created.warnings);
            daemon.api.start_container(&container.name, None).await
        };
        if let Err(error) = started.await {
            // What cannot be removed now is swept when the run ends.
            let _ = container.stop().await;
            return Err(failure("start a container", error));
        }
        Ok(Started { sandbox: Box::new(container), warnings })
    }

    fn was_used(&self) -> bool {
        self.daemon.initialized()
    }

    async fn sweep(&self) -> Result<usize, Error> {
        let api = &self.daemon().await?.api;
        let filters = HashMap::from([("label", vec![format!("{INVOCATION_LABEL}={}", self.owner.invocation)])]);
        let options = ListContainersOptionsBuilder::new().all(true).filters(&filters).build();
        let found = api.list_containers(Some(options)).await.map_err(|error| failure("list containers", error))?;
        let containers: Vec<_> =
            found.into_iter().filter_map(|found| Some(Container::new(api.clone(), found.id?, None))).collect();
        futures_util::future::try_join_all(containers.iter().map(Container::stop)).await?;
        Ok(containers.len())
    }
}

async fn connect(host: Option<&str>) -> Result<Daemon, Error> {
    let host = host.map(str::to_owned).or_else(|| std::env::var("DOCKER_HOST").ok().filter(|host| !host.is_empty()));
    let host = host.unwrap_or_else(usual_socket);
    let ask = async {
        let api = bollard::Docker::connect_with_host(&host)?.with_timeout(CONNECT_TIMEOUT);
        let info = api.info().await?;
        Ok(Daemon {
            api: api.with_timeout(REQUEST_TIMEOUT),
            cpus: info.ncpu.unwrap_or(i64::MAX) as f64,
            architecture: architecture(info.architecture.as_deref().unwrap_or(std::env::consts::ARCH)).to_owned(),
        })
    };
    ask.await.map_err(|error: ApiError| {
        Error::passing(format!(
            "no Docker daemon answers at {host}: {}. Install and start Docker or Podman, or set `DOCKER_HOST`",
            cause(&error)
        ))
    })
}

/// The first socket that exists of Docker, Docker Desktop, Colima, rootless Docker and Podman.
fn usual_socket() -> String {
    const SYSTEM: &str = "/var/run/docker.sock";
    let below = |variable, path| Some(format!("{}/{path}", std::env::var(variable).ok()?));
    let sockets = [
        Some(SYSTEM.to_owned()),
        below("HOME", ".docker/run/docker.sock"),
        below("HOME", ".colima/default/docker.sock"),
        below("XDG_RUNTIME_DIR", "docker.sock"),
        below("XDG_RUNTIME_DIR", "podman/podman.sock"),
        Some("/run/podman/podman.sock".to_owned()),
    ];
    let found = sockets.into_iter().flatten().find(|path| std::path::Path::new(path).exists());
    format!("unix://{}", found.as_deref().unwrap_or(SYSTEM))
}

fn status(error: &ApiError) -> Option<u16> {
    match error {
        ApiError::DockerResponseServerError { status_code, .. } => Some(*status_code),
        _ => None,
    }
}

/// The daemon's own words, or the innermost error: the layers between say nothing.
fn cause(error: &ApiError) -> String {
    match error {
        ApiError::DockerResponseServerError { message, .. } | ApiError::DockerStreamError { error: message } => {
            message.trim().to_owned()
        }
        _ => {
            let chain = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
            chain.last().map(ToString::to_string).unwrap_or_default()
        }
    }
}

fn failure(action: &str, error: ApiError) -> Error {
    // A request that the daemon calls bad will be bad next time too.
    Error { message: format!("Docker could not {action}: {}", cause(&error)), may_pass: status(&error) != Some(400) }
}
