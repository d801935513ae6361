//! The backends that a run uses, and the removal of what it or a dead run left in them.

use std::collections::HashMap;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use crate::event::{Event, Observer};
use crate::plan::Plan;
use crate::plan::cache::Planned;
use crate::sandbox::{self, Backend, Owner, Settings};
use crate::store::{self, Scratch, Store};
use crate::text;

/// Only those that some trial may need, so that a cached run contacts no daemon.
pub struct Sandboxes(HashMap<Settings, Arc<dyn Backend>>);

impl Sandboxes {
    /// Notes in the store where sandboxes may appear, before any does.
    pub fn new(
        plan: &Plan,
        trials: &[Planned],
        run_id: &str,
        store: &Store,
        cancel: &CancellationToken,
    ) -> Result<(Self, Scratch), store::Error> {
        let needed: indexmap::IndexSet<_> =
            trials.iter().filter(|trial| trial.may_run()).map(|trial| &trial.job.sandbox).collect();
        let scratch = store.new_scratch(&needed)?;
        let private = [std::env::home_dir(), Some(store.root().to_owned())]
            .into_iter()
            .flatten()
            .filter_map(|path| path.canonicalize().ok());
        let owner = Owner {
            run_id: run_id.to_owned(),
            invocation: scratch.id.clone(),
            hidden: private.chain(plan.hidden.clone()).collect(),
            scratch: scratch.path().to_owned(),
            cancel: cancel.clone(),
        };
        Ok((Self::of(needed, &owner), scratch))
    }

    fn of<'a>(settings: impl IntoIterator<Item = &'a Settings>, owner: &Owner) -> Self {
        Self(settings.into_iter().map(|settings| (settings.clone(), settings.backend(owner))).collect())
    }

    pub fn get(&self, settings: &Settings) -> Arc<dyn Backend> {
        self.0[settings].clone()
    }

    /// The backends that cannot be used at all.
    pub async fn outages(&self) -> HashMap<Settings, sandbox::Error> {
        let checks =
            self.0.iter().map(async |(settings, backend)| Some((settings.clone(), backend.check().await.err()?)));
        futures_util::future::join_all(checks).await.into_iter().flatten().collect()
    }

    async fn sweep(&self) -> Result<usize, sandbox::Error> {
        let swept = futures_util::future::join_all(self.0.values().map(|backend| backend.sweep())).await;
        swept.into_iter().sum()
    }

    /// If a daemon has gone, the scratch folder stays so that a later run tries again.
    pub async fn clean_up(&self, scratch: &Scratch, observer: &mut dyn Observer) {
        let swept = futures_util::future::join_all(
            self.0.values().filter(|backend| backend.was_used()).map(|backend| backend.sweep()),
        )
        .await;
        match swept.into_iter().find_map(Result::err) {
            None => scratch.remove(),
            Some(error) => observer
                .observe(Event::Warning(&format!("sandboxes may be left, which the next run will remove: {error}"))),
        }
    }
}

/// What a dead process had, now held by this one.
pub struct Abandoned {
    scratch: Scratch,
    sandboxes: Sandboxes,
}

/// Removes the sandboxes of runs that died. A live run holds its lock, so its own are never among them.
pub async fn sweep_abandoned(store: &Store, observer: &mut dyn Observer) -> Vec<Abandoned> {
    let mut swept = Vec::new();
    for scratch in store.abandoned_scratch().unwrap_or_default() {
        let settings: Vec<Settings> = scratch.sandboxes().unwrap_or_default();
        let sandboxes = Sandboxes::of(&settings, &Owner { invocation: scratch.id.clone(), ..Owner::default() });
        match sandboxes.sweep().await {
            Ok(0) => {}
            Ok(count) => observer
                .observe(Event::Note(&format!("removed {} of a run that died", text::count(count, "container")))),
            Err(error) => {
                observer.observe(Event::Warning(&format!("a run that died may have left sandboxes: {error}")));
                continue;
            }
        }
        swept.push(Abandoned { scratch, sandboxes });
    }
    swept
}

/// Sweeps once more before forgetting: a daemon may have been making a container when its run died.
pub async fn finish_sweep(abandoned: Vec<Abandoned>) {
    for Abandoned { scratch, sandboxes } in abandoned {
        if sandboxes.sweep().await.is_ok() {
            scratch.remove();
        }
    }
}
