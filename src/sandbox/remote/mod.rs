//! Sandboxes on other machines: Kubernetes, hosted services and plugins. Each service implements the thin trait in
//! `provider`, and the rest is shared:
//!
//! - `retrying_provider` has the rules for calling a service.
//! - `images` gets images to the service, and `programs` gets the agent into each sandbox.
//! - `start` creates a sandbox and sets it up.
//! - `remote_sandbox` runs a trial's commands through `relay`.
//! - `connected_sandbox` adds the sandbox's `lease`, its `network` policy and its `tunnel` to the gateway.

mod bundle;
mod connected_sandbox;
mod daytona;
mod download;
mod image_config;
mod images;
mod islo;
mod kubernetes;
mod label;
mod lease;
mod network;
mod pacer;
mod plugin;
mod programs;
mod provider;
mod quota;
mod refusals;
mod relay;
mod remote_sandbox;
mod rest;
mod retrying_provider;
mod runloop;
mod service;
mod start;
mod temp_file;
mod tunnel;
mod upload;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use async_trait::async_trait;
use futures_util::{StreamExt, stream};
use tokio::sync::OnceCell;

use super::outbound::{Outbound, Route};
use super::registry::{self, Repository};
use super::tunnel::program::OwnProgram;
use super::{
    Backend, Error, Handle, Image, ImageSource, Owner, Sandbox, SandboxRequirements, Started, Variables, platform,
};
use crate::util::parallel::lock;
use image_config::ImageConfig;
use images::{Images, Wanted};
use network::Filter;
pub use plugin::shim::install as install_shim;
use programs::Programs;
use provider::{Abilities, Provider, name_prefix};
use remote_sandbox::RemoteSandbox;
use retrying_provider::RetryingProvider;
pub use service::{Cluster, Kind, Program, REGISTRY_VARIABLE, Service};
use start::Start;
use tunnel::TunnelRecord;

const DELETES_AT_ONCE: usize = 32;

/// Returns the provider for a service, without contacting the service.
fn new_provider(service: &Service, owner: &Owner) -> Box<dyn Provider> {
    match service.provider {
        Kind::Kubernetes | Kind::Gke => Box::new(kubernetes::Kubernetes::new(service, owner)),
        Kind::Daytona => Box::new(daytona::Daytona::new(service, owner)),
        Kind::Islo => Box::new(islo::Islo::new(owner)),
        Kind::Runloop => Box::new(runloop::Runloop::new(owner)),
        // These services have shims, which are plugins.
        Kind::E2b | Kind::Modal | Kind::Tensorlake | Kind::Plugin => Box::new(plugin::Plugin::new(service, owner)),
    }
}

/// The [`Backend`] for every remote service.
pub struct RemoteBackend {
    service: Service,
    owner: Owner,
    provider: Arc<RetryingProvider>,
    abilities: OnceCell<Abilities>,
    images: Images,
    programs: Programs,
    /// The copy of evalwright that serves a tunnel in this service's sandboxes.
    own_program: OnceLock<Result<OwnProgram, Error>>,
    tunnels: TunnelRecord,
    /// The settings of each prepared image, by [`Image::id`].
    configs: Mutex<HashMap<String, ImageConfig>>,
    was_used: AtomicBool,
}

impl RemoteBackend {
    pub fn new(service: &Service, owner: &Owner) -> Self {
        let provider = Arc::new(RetryingProvider::new(service.provider.name(), new_provider(service, owner), owner));
        Self {
            programs: Programs::new(provider.clone(), owner.notices.clone()),
            provider,
            own_program: OnceLock::new(),
            tunnels: TunnelRecord::default(),
            abilities: OnceCell::new(),
            images: Images::new(service, owner),
            configs: Mutex::default(),
            was_used: false.into(),
            service: service.clone(),
            owner: owner.clone(),
        }
    }

    async fn abilities(&self) -> Result<Abilities, Error> {
        self.abilities.get_or_try_init(|| self.provider.hello()).await.copied()
    }

    fn own_program(&self) -> Result<&OwnProgram, Error> {
        let found = self.own_program.get_or_init(|| OwnProgram::find(platform::processor(&self.service.platform)));
        found.as_ref().map_err(Error::clone)
    }
}

#[async_trait]
impl Backend for RemoteBackend {
    async fn check(&self) -> Result<(), Error> {
        self.abilities().await.map(drop)
    }

    async fn admit(&self, requirements: &SandboxRequirements) -> Result<(), Error> {
        let abilities = self.abilities().await?;
        let can_build = abilities.builds || self.service.registry.is_some();
        let unmet = if requirements.gpus > 0 && !abilities.gpus {
            "a GPU"
        } else if let Some(unmet) = network::unmet(requirements, &abilities) {
            unmet.need()
        } else if matches!(requirements.image, ImageSource::Build { .. }) && !can_build {
            "an image built, with no `registry` set"
        } else if Filter::choose(requirements, &abilities).needs_tunnel(requirements) {
            return self.own_program().and(self.tunnels.check());
        } else {
            return Ok(());
        };
        let kind = self.service.provider.name();
        Err(Error::permanent(format!("the `{kind}` sandbox cannot run a task that needs {unmet}")))
    }

    async fn resolve(&self, image: &str, _newest: bool) -> Result<Option<String>, Error> {
        Repository::of(image)?.known_digest().await.map(Some)
    }

    async fn pull_warnings(&self, images: BTreeSet<String>) -> Vec<String> {
        // The service pulls the images, but this machine reads their settings, which counts as a pull too.
        let is_unread = |image: &String| {
            let digest = image.split_once('@').map_or("", |(_, digest)| digest);
            Repository::saved_config(digest, &self.service.platform).is_none()
        };
        registry::pull_warnings(&images.into_iter().filter(is_unread).collect::<Vec<_>>()).await
    }

    async fn prepare(&self, requirements: &SandboxRequirements, _: &Variables) -> Result<Image, Error> {
        let abilities = self.abilities().await?;
        let may_need_tunnel = (requirements.may_use_gateway && abilities.streams)
            || Filter::choose(requirements, &abilities).needs_tunnel(requirements);
        let tunnel = if may_need_tunnel { self.own_program().ok() } else { None };
        let programs = start::programs(requirements, tunnel, false);
        let bundles = self.programs.prepare(programs, abilities.stores).await?.stored();
        let wanted = Wanted { requirements, bundles: &bundles };
        let prepared = self.images.prepare(&self.provider, abilities.builds, wanted).await?;
        let image = Image {
            id: Some(prepared.id.clone()),
            workdir: prepared.config.workdir.clone(),
            variables: prepared.config.env.iter().map(|(name, _)| name.clone()).collect(),
            ..Image::default()
        };
        lock(&self.configs).insert(prepared.id, prepared.config);
        Ok(image)
    }

    async fn outbound(&self, requirements: &SandboxRequirements) -> Result<Outbound, Error> {
        // Only traffic that leaves through the egress proxy meets this machine's certificate authorities.
        match Filter::choose(requirements, &self.abilities().await?) {
            Filter::Proxy => Outbound::new(Route::Direct),
            Filter::None | Filter::Service => Ok(Outbound::default()),
        }
    }

    async fn start(
        &self,
        image: &Image,
        requirements: &SandboxRequirements,
        variables: &Variables,
    ) -> Result<Started, Error> {
        let image = image.id.as_deref().unwrap_or_default();
        let abilities = self.abilities().await?;
        let filter = Filter::choose(requirements, &abilities);
        let start = Start {
            service: &self.service,
            owner: &self.owner,
            provider: &self.provider,
            abilities,
            filter,
            tunnel_program: filter.needs_tunnel(requirements).then(|| self.own_program()).transpose()?,
            tunnels: &self.tunnels,
            image,
            config: lock(&self.configs)[image].clone(),
            requirements,
            variables,
        };
        let delivery = self.programs.prepare(start.programs(), abilities.stores).await?;
        self.was_used.store(true, Ordering::Relaxed);
        let sandbox = Box::pin(start.run(delivery)).await?;
        Ok(Started { sandbox: Box::new(sandbox), warnings: Vec::new() })
    }

    async fn reopen(&self, handle: &Handle) -> Result<Box<dyn Sandbox>, Error> {
        self.check().await?;
        let Handle { id, env, user, workdir, .. } = handle.clone();
        self.provider.inner.adopt(&id);
        let config = ImageConfig { env, user, workdir, entrypoint: Vec::new() };
        Ok(Box::new(RemoteSandbox::new(self.provider.clone(), id, config)))
    }

    fn was_used(&self) -> bool {
        self.was_used.load(Ordering::Relaxed)
    }

    async fn sweep(&self) -> Result<usize, Error> {
        self.provider.remove_temp_files();
        self.check().await?;
        let prefix = name_prefix(Some(&self.owner.invocation));
        // The prefix is checked again, so that a provider's mistake cannot delete another owner's sandbox.
        let listed = self.provider.list(Some(&self.owner.invocation)).await?.into_iter();
        let leftovers: Vec<_> =
            listed.filter(|found| found.name.starts_with(&prefix)).map(|found| found.sandbox).collect();
        let deletes =
            stream::iter(leftovers).map(|sandbox| async move { self.provider.delete(&sandbox).await.map(|()| 1) });
        let deleted = deletes.buffer_unordered(DELETES_AT_ONCE).collect::<Vec<_>>().await;
        let count = deleted.into_iter().sum::<Result<usize, Error>>()?;
        self.provider.clean_up().await.map(|()| count)
    }

    async fn owners(&self) -> Result<BTreeMap<String, usize>, Error> {
        self.check().await?;
        let is_id = |text: &str, digits| text.len() == digits && text.bytes().all(|digit| digit.is_ascii_hexdigit());
        let mut owners = BTreeMap::new();
        for found in self.provider.list(None).await? {
            let parts = found.name.strip_prefix(&name_prefix(None)).and_then(|rest| rest.split_once('-'));
            if let Some((owner, _)) = parts.filter(|(owner, suffix)| is_id(owner, 16) && is_id(suffix, 12)) {
                *owners.entry(owner.to_owned()).or_default() += 1;
            }
        }
        Ok(owners)
    }
}
