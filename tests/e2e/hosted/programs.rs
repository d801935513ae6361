//! Tests how an agent's build gets into hosted sandboxes.

use std::collections::HashSet;

use super::all_solved;
use crate::support::standin::StandIn;
use crate::support::*;

for_each!(daytona, runloop, e2b, modal, tensorlake: [the_agent_is_sent_once_for_all_images_and_runs]);

const SIZE: u64 = 10 << 20;
const OFFLINE: &str = "[environment]\nnetwork_mode = 'no-network'\n";

/// Returns a project with three tasks on three images. Its agent's build is published in `published/`, and answers only if
/// the build is whole.
fn project(standin: &StandIn) -> Project {
    project_with_build_of(standin, SIZE)
}

fn project_with_build_of(standin: &StandIn, size: u64) -> Project {
    let project = standin.project();
    let mut ballast = vec![0; size as usize];
    getrandom::fill(&mut ballast).unwrap();
    project.write("build/lib/ballast", ballast);
    let hash = rig::output_of("sha256sum", &[project.path("build/lib/ballast").to_str().unwrap()])[..64].to_owned();
    let script = format!("#!/bin/bash\nsha256sum \"${{0%/*}}/lib/ballast\" | grep -q ^{hash} && echo 42 >answer\n");
    project.write("build/tool", script).write("published/tool.tar.gz", "").chmod("build/tool", 0o755);
    let [build, archive] =
        ["build", "published/tool.tar.gz"].map(|path| project.path(path).to_str().unwrap().to_owned());
    rig::output_of("tar", &["-czf", &archive, "-C", &build, "."]);

    let url = standin.ask(json!({"publish": project.path("published")}));
    let url = url.as_str().unwrap().trim_end_matches('/');
    // Pins are remembered by URL and version, in a downloads folder that outlives the test.
    let definition = format!(
        "version: 1\nname: tool\ninstall:\n  archive: {{amd64: '{url}/tool.tar.gz'}}\n  version: 'v{hash}'\n\
         command: '\"$EVALWRIGHT_PROGRAM/tool\"'\n"
    );
    project.write("tool.yaml", definition).pipeline(
        "agents:\n  mine: {definition: tool.yaml}\nsteps:\n  main:\n    eval: {dataset: all, agent: mine, sandbox: BOX, retries: 0}\n",
    );
    for name in ["a", "b", "c"] {
        project.task(name).append(&format!("tasks/{name}/environment/Dockerfile"), &format!("ENV TASK={name}\n"));
    }
    project
}

/// Runs the tasks, and returns the run's output with the number of whole copies of the agent that the service received.
fn run_counting_copies(standin: &StandIn, project: &Project) -> (Output, u64) {
    standin.reset();
    let output = project.call("run --refresh --format json").exits(0);
    all_solved(&output.json(), 3);
    (output, standin.assert_clean()["bytes_received"].as_u64().unwrap() / SIZE)
}

fn the_agent_is_sent_once_for_all_images_and_runs(standin: &StandIn) {
    let project = project(standin);
    for name in ["a", "b", "c"] {
        project.write(&format!("tasks/{name}/task.toml"), OFFLINE);
    }
    assert_eq!(run_counting_copies(standin, &project).1, 1);
    assert_eq!(run_counting_copies(standin, &project).1, 0);
}

#[test]
fn without_storage_a_sandbox_downloads_the_pinned_build_or_is_sent_it() {
    let standin = &need!(StandIn::start("islo"));
    let project = project(standin);
    let (downloaded, copies) = run_counting_copies(standin, &project);
    assert_eq!(copies, 0);
    assert!(!downloaded.stderr.contains("is uploaded"), "{}", downloaded.stderr);

    project.write("tasks/a/task.toml", OFFLINE);
    let (uploaded, copies) = run_counting_copies(standin, &project);
    uploaded.says("is uploaded to each sandbox, a few at a time");
    assert_eq!(copies, 1);

    // The published file is replaced after it was pinned, and this machine still has the pinned build.
    project.write("tasks/a/task.toml", "").write("published/tool.tar.gz", "#!/bin/bash\necho 41 >answer\n");
    let (replaced, copies) = run_counting_copies(standin, &project);
    replaced.says("the download does not have the pinned hash");
    assert_eq!(copies, 3);
}

#[test]
fn an_image_without_gzip_unpacks_the_stored_copy_with_python_or_is_sent_the_agent() {
    let standin = &need!(StandIn::start("runloop"));
    let project = project(standin);
    for name in ["a", "b", "c"] {
        project.write(&format!("tasks/{name}/task.toml"), OFFLINE);
        project.append(&format!("tasks/{name}/environment/Dockerfile"), "RUN rm /usr/bin/gzip\n");
    }
    assert_eq!(run_counting_copies(standin, &project).1, 1);

    project.append("tasks/a/environment/Dockerfile", "RUN rm /usr/bin/python3\n");
    let (uploaded, copies) = run_counting_copies(standin, &project);
    uploaded.says("the image has no gzip or python3");
    assert_eq!(copies, 1);
}

#[test]
fn a_sandbox_downloads_a_wheel_from_the_users_index() {
    let standin = &need!(StandIn::start("islo"));
    let mut project = project(standin);
    let metadata = "tool-1.0.0.dist-info";
    project
        .write(&format!("{metadata}/METADATA"), "Metadata-Version: 2.1\nName: tool\nVersion: 1.0.0\n")
        .write(&format!("{metadata}/WHEEL"), "Wheel-Version: 1.0\nRoot-Is-Purelib: false\n")
        .write(&format!("{metadata}/RECORD"), "");
    let wheel = "tool-1.0.0-py3-none-manylinux_2_17_x86_64.whl";
    let path = format!("published/{wheel}");
    let mut zip = project.prepare(&standin.interpreter);
    Output::from(zip.args(["-m", "zipfile", "-c", &path, "build", metadata]).output().unwrap()).exits(0);
    let hash = rig::output_of("sha256sum", &[project.path(&path).to_str().unwrap()])[..64].to_owned();
    project.write("published/links.html", format!("<a href='{wheel}#sha256={hash}'>{wheel}</a>"));
    let url = standin.ask(json!({"publish": project.path("published")}));
    // Pins are remembered by package and version, so this test needs a downloads folder of its own.
    let downloads = project.cache();
    project.set_env("EVALWRIGHT_CACHE_DIR", downloads.to_str().unwrap());
    project.set_env("UV_FIND_LINKS", &format!("{}/links.html", url.as_str().unwrap()));
    project.set_env("UV_DEFAULT_INDEX", url.as_str().unwrap());
    project.write(
        "tool.yaml",
        "version: 1\nname: tool\ninstall:\n  wheel: {package: tool, folder: build}\n  version: 1.0.0\n\
         command: 'bash \"$EVALWRIGHT_PROGRAM/tool\"'\n",
    );
    assert_eq!(run_counting_copies(standin, &project).1, 0);
}

#[test]
fn trials_wait_for_their_upload_without_a_sandbox() {
    const TURNS: usize = 32;
    let standin = &need!(StandIn::start("islo"));
    let project = project_with_build_of(standin, 1000);
    all_solved(&project.run("", 0), 3);
    standin.reset();
    // Each trial learns only in its sandbox that the download fails, and no upload can end yet.
    project.write("published/tool.tar.gz", "replaced");
    standin.arm(json!({"arm": "server_error", "on": "put", "matching": ".000000", "times": 1_000_000}));
    project.replace("evalwright.yaml", "retries: 0", "retries: 0, attempts: 11");
    let running = project.spawn("run --format json --refresh --n-concurrent 33");
    wait_until("only the trials that have a turn have a sandbox", || {
        let is_first_piece = |request: &Json| request["query"].to_string().contains(".000000");
        let uploads = standin.requests().into_iter().filter(is_first_piece);
        let sandboxes: HashSet<_> = uploads.map(|request| request["path"].to_string()).collect();
        sandboxes.len() == TURNS && standin.state()["live"] == TURNS
    });

    standin.reset();
    all_solved(&running.wait().exits(0).json(), 33);
    assert_eq!(standin.assert_clean()["created"], 1);
}
