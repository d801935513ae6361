//! Waits for a task's health check, by Docker's rules.

use std::time::{Duration, Instant};

use crate::dataset::config::Healthcheck;
use crate::sandbox::{Error, Exec, Exit, Sandbox};

pub async fn await_healthy(sandbox: &dyn Sandbox, check: &Healthcheck) -> Result<(), Error> {
    let probe = Exec {
        argv: ["bash", "-c", &check.command].map(String::from).into(),
        timeout: Some(Duration::from_secs_f64(check.timeout_sec)),
        ..Exec::default()
    };
    let started = Instant::now();
    let mut failures = 0;
    loop {
        // Failures in the start period are free.
        let starting = started.elapsed().as_secs_f64() < check.start_period_sec;
        let code = match sandbox.exec(&probe, &mut |_, _| {}).await? {
            Exit::Code(0) => return Ok(()),
            Exit::Code(code) => code,
            Exit::TimedOut => {
                return Err(Error::passing(format!("the health check did not end within {} s", check.timeout_sec)));
            }
        };
        failures += u64::from(!starting);
        if !starting && failures >= check.retries {
            return Err(Error::passing(format!(
                "the health check `{}` keeps failing, with exit code {code}",
                check.command
            )));
        }
        tokio::time::sleep(Duration::from_secs_f64(if starting {
            check.start_interval_sec
        } else {
            check.interval_sec
        }))
        .await;
    }
}
