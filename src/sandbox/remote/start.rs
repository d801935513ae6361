//! Creates a remote sandbox, and does for it what Docker does for a container.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;

use super::bundle::Content;
use super::connected_sandbox::ConnectedSandbox;
use super::image_config::ImageConfig;
use super::images;
use super::label::label_value;
use super::lease::{Lease, Terms};
use super::network::Filter;
use super::programs::{Delivered, Delivery, Program};
use super::provider::{Abilities, CreateRequest, Network, OWNER_LABEL, RUN_LABEL, name_prefix};
use super::remote_sandbox::RemoteSandbox;
use super::retrying_provider::RetryingProvider;
use super::service::Service;
use super::tunnel::{self, Tunnel, TunnelRecord};
use crate::sandbox::tunnel::program::OwnProgram;
use crate::sandbox::{Condition, Error, Exec, KEEP_ALIVE, Owner, Sandbox, SandboxRequirements, Variables, archive};
use crate::util::digest::random_hex;
use crate::util::text;

/// The start of one sandbox.
pub struct Start<'a> {
    pub service: &'a Service,
    pub owner: &'a Owner,
    pub provider: &'a Arc<RetryingProvider>,
    pub abilities: Abilities,
    pub filter: Filter,
    /// The copy of evalwright, if the sandbox needs a tunnel.
    pub tunnel_program: Option<&'a OwnProgram>,
    pub tunnels: &'a TunnelRecord,
    /// The service's id for the image, and the image's settings.
    pub image: &'a str,
    pub config: ImageConfig,
    pub requirements: &'a SandboxRequirements,
    pub variables: &'a Variables,
}

/// Returns the programs that a sandbox needs. `tunnel` is the copy of evalwright, if it needs that.
pub fn programs(requirements: &SandboxRequirements, tunnel: Option<&OwnProgram>, is_online: bool) -> Vec<Program> {
    let agent = requirements.mount.as_ref().map(|mount| Program {
        name: "the agent",
        content: Content::Folder(mount.folder.clone()),
        folder: mount.at,
        published: requirements.mount_source.clone().filter(|_| is_online),
    });
    let tunnel = tunnel.map(|program| Program {
        name: "the copy of evalwright that carries the gateway",
        content: Content::OwnProgram(program.clone()),
        folder: tunnel::FOLDER,
        published: None,
    });
    agent.into_iter().chain(tunnel).collect()
}

impl Start<'_> {
    fn first_network(&self) -> Network {
        self.filter.first_network(self.requirements, self.variables.first_policy.as_ref())
    }

    pub fn programs(&self) -> Vec<Program> {
        programs(self.requirements, self.tunnel_program, self.first_network() == Network::Public)
    }

    pub async fn run(&self, mut delivery: Delivery<'_>) -> Result<ConnectedSandbox, Error> {
        loop {
            if self.variables.held_sandboxes > 0 {
                // The trials in the queue may be waiting for the room that this trial's other sandboxes take.
                delivery.skip_queue();
            } else {
                self.unless_interrupted(delivery.await_turn(self.image).map(Ok)).await?;
            }
            let mut sandbox = self.create(&delivery).await?;
            let result = self.unless_interrupted(Box::pin(self.set_up(&mut sandbox, &mut delivery))).await;
            if matches!(result, Ok(Delivered::All)) {
                return Ok(sandbox);
            }
            // A sandbox that cannot be removed now is swept when the run ends.
            let _ = sandbox.stop().await;
            result?;
        }
    }

    async fn unless_interrupted<T>(&self, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        self.owner.cancel.run_until_cancelled(work).await.unwrap_or_else(|| Err(Error::transient("interrupted")))
    }

    async fn create(&self, delivery: &Delivery<'_>) -> Result<ConnectedSandbox, Error> {
        let Self { owner, requirements, variables, .. } = *self;
        let labels = [(RUN_LABEL, &owner.run_id), (OWNER_LABEL, &owner.invocation)];
        let labels = labels.map(|(label, value)| (label.to_owned(), value.clone()));
        let trial_labels = variables.labels.iter().map(|(label, value)| (label.clone(), label_value(value)));
        let longest = Duration::from_secs(self.service.max_lifetime_sec);
        let terms = Terms::new(requirements.lifetime, longest, self.abilities.renews, delivery.upload_size());
        let request = CreateRequest {
            name: name_prefix(Some(&owner.invocation)) + &random_hex(12),
            image: self.image.to_owned(),
            labels: labels.into_iter().chain(trial_labels).collect(),
            resources: images::resources(requirements),
            network: self.first_network(),
            changes_network: self.filter == Filter::Service && requirements.egress.is_some_and(|egress| egress.changes),
            lifetime_sec: terms.term.as_secs(),
            bundles: delivery.stored(),
            programs_mb: delivery.disk_mb(),
        };
        let id = self.provider.create(&request, variables.held_sandboxes).await?;

        let mut config = self.config.clone();
        config.env.extend(variables.outbound.certificate_variables());
        config.env.extend(variables.sandbox.iter().cloned());
        config.workdir = requirements.workdir.clone().or(config.workdir);
        let lease = Lease::start(self.provider.clone(), id.clone(), terms);
        let sandbox = RemoteSandbox::new(self.provider.clone(), id, config);
        Ok(ConnectedSandbox::new(sandbox, self.provider.clone(), lease, self.filter, request.network))
    }

    /// Provides the programs and the tunnel, creates the working folder and starts the entrypoint.
    async fn set_up(&self, sandbox: &mut ConnectedSandbox, delivery: &mut Delivery<'_>) -> Result<Delivered, Error> {
        let Self { requirements, variables, config: image, .. } = self;
        self.provider.wait(&sandbox.inner.id, requirements.timeout, variables.held_sandboxes).await?;
        let tools = sandbox.inner.check_tools().await?;
        if !tools.missing.is_empty() {
            let missing = text::names(&tools.missing);
            let kind = self.service.provider.name();
            return Err(Error::permanent(format!("the image lacks {missing}, which a `{kind}` sandbox needs")));
        }
        if delivery.deliver(&sandbox.inner, self.image, tools.gunzip).await? == Delivered::NeedsTurn {
            return Ok(Delivered::NeedsTurn);
        }
        if let Some(certificates) = &variables.outbound.certificates {
            sandbox.put(archive::of_small_mount(certificates)?).await?;
        }
        if let Some(program) = self.tunnel_program {
            let tunnel = self.open_tunnel(&sandbox.inner, program).await?;
            sandbox.set_tunnel(tunnel);
        }
        if let Some(workdir) = requirements.workdir.as_ref().filter(|workdir| Some(*workdir) != image.workdir.as_ref())
        {
            sandbox.inner.run_script("make the working directory", r#"mkdir -p -- "$1""#, &[workdir]).await?;
        }
        if !image.entrypoint.is_empty() && !self.abilities.runs_entrypoint {
            let argv = image.entrypoint.iter().cloned().chain(KEEP_ALIVE.map(String::from)).collect();
            let workdir = Some(image.workdir.clone().unwrap_or_else(|| "/".into()));
            sandbox.inner.start_entrypoint(Exec { argv, workdir, ..Exec::default() }).await?;
        }
        Ok(Delivered::All)
    }

    async fn open_tunnel(&self, sandbox: &RemoteSandbox, program: &OwnProgram) -> Result<Tunnel, Error> {
        // Unless the proxy is the sandbox's only way out, the sandbox has no business with this machine's network.
        let acceptor = match self.filter {
            Filter::Proxy => &self.variables.acceptor,
            Filter::None | Filter::Service => &self.variables.gateway_acceptor,
        };
        let acceptor = acceptor.clone().ok_or_else(|| Error::permanent("the sandbox has no egress proxy"))?;
        let opened = Tunnel::open(self.provider.clone(), sandbox.id.clone(), program, acceptor).await;
        // A sandbox that was lost says nothing about the service's streams.
        if opened.is_ok() || sandbox.condition().await == Condition::Running {
            self.tunnels.record(&opened, &self.owner.notices);
        }
        opened
    }
}
