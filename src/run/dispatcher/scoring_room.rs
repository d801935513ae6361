//! Makes the sandboxes of `command` criteria wait for their machine's CPUs and memory, as trials do.

use tokio::sync::oneshot;

use super::{Dispatcher, Done};
use crate::run::schedule;

impl Dispatcher<'_> {
    /// Grants each waiting request for which there is room, oldest first.
    pub(super) fn grant_room(&mut self) {
        for request in std::mem::take(&mut self.awaiting_room) {
            let demand = schedule::demand(&request.spec);
            let Some(claim) = self.schedule.queue.claim(&request.machine, demand, request.overcommit) else {
                self.awaiting_room.push(request);
                continue;
            };
            let (room, dropped) = oneshot::channel();
            let _ = request.reply.send(room);
            self.tasks.spawn(async move {
                let _ = dropped.await;
                Done::Released(claim)
            });
        }
    }
}
