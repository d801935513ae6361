//! Tests the aids to writing a pipeline: `init`, the schemas, the references, completions and `doctor`.

use std::path::Path;

use crate::support::*;

#[test]
fn init_makes_a_project_that_passes_and_overwrites_nothing() {
    let mut project = Project::new(need!(rig::local()));
    project.cut_docker();
    project.call("init").exits(0).prints("evalwright.yaml");
    project.call("check").exits(0).prints("0 warnings");
    assert_eq!(spent(&project.run("", 0)), [3, 0]);
    assert_holds(&project.read("evalwright.yaml"), "$schema=evalwright.schema.json");
    assert_eq!(project.read("evalwright.schema.json"), project.call("schema").stdout);
    project.append("agent/run.sh", "# mine").call("init").exits(2).says("nothing was written");
    project
        .call("init --workflow")
        .exits(0)
        .prints(".github/workflows/evalwright.yml")
        .says("replace `OWNER/evalwright@main`");
    assert!(project.read("agent/run.sh").ends_with("# mine"));
}

#[test]
fn the_workflow_follows_the_default_branch() {
    let project = Project::offline();
    let branches = || {
        project.call("init --workflow").exits(0);
        let text = project.read(".github/workflows/evalwright.yml");
        std::fs::remove_dir_all(project.path(".github")).unwrap();
        text
    };
    project.git("init -q -b trunk");
    assert_holds(&branches(), "branches: [\"trunk\"]");
    project.commit().git("checkout -q -b topic");
    assert_holds(&branches(), "branches: [\"trunk\"]");
    project.git("symbolic-ref refs/remotes/origin/HEAD refs/remotes/origin/stable");
    assert_holds(&branches(), "branches: [\"stable\"]");
}

#[test]
fn the_generated_files_are_current() {
    let schemas = ["pipeline", "agent"].map(|kind| (format!("schema {kind}"), format!("schemas/{kind}.schema.json")));
    let pages = ["pipeline", "agent", "commands"]
        .map(|page| (format!("reference {page}"), format!("docs/reference/{page}.md")));
    for (command, file) in schemas.into_iter().chain(pages) {
        let stored = std::fs::read_to_string(Path::new(REPOSITORY).join(&file)).unwrap();
        // The schemas are compiled into the program, so the shell must not empty one before Cargo has built it.
        assert!(
            Project::offline().call(&command).exits(0).stdout == stored,
            "it is stale; run `{BINARY} {command} > {file}`"
        );
    }
}

#[test]
fn every_field_has_a_description_a_default_and_an_example_that_fit_it() {
    for kind in ["pipeline", "agent"] {
        let schema = Project::offline().call(&format!("schema {kind}")).exits(0).json();
        for part in schema["definitions"].as_object().unwrap().values().chain([&schema]) {
            for (name, field) in part["properties"].as_object().into_iter().flatten() {
                let description = field["description"].as_str().unwrap();
                assert!(description.contains(" Default: ") || description.ends_with(" Required."), "{name}");
                let alone =
                    jsonschema::draft7::new(&json!({"allOf": [field], "definitions": schema["definitions"]})).unwrap();
                let is_empty_list = description.ends_with("Default: none.")
                    && alone.is_valid(&json!([]))
                    && !alone.is_valid(&Json::Null);
                assert!(!is_empty_list || field["default"] == json!([]), "{name} has no default");
                assert!(!field["examples"][0].is_null(), "{name} has no example");
                for value in [&field["examples"][0]].into_iter().chain(field.get("default")) {
                    assert!(alone.is_valid(value), "{name}: {value}");
                }
            }
        }
    }
}

#[test]
fn an_independent_validator_accepts_the_examples_and_rejects_mistakes() {
    need!(rig::on_path("check-jsonschema"));
    let project = Project::offline();
    let validate = |kind: &str, files: Vec<std::path::PathBuf>| {
        let schema = format!("{REPOSITORY}/schemas/{kind}.schema.json");
        Output::from(project.prepare("check-jsonschema").args(["--schemafile", &schema]).args(files).output().unwrap())
    };
    let yaml_in = |folder: &str| {
        files_below(&Path::new(REPOSITORY).join(folder))
            .into_iter()
            .filter(|file| file.extension().is_some_and(|ending| ending == "yaml"))
    };
    let templated = "version: 1\nbudget_usd: '{{ vars.a }}'\nsteps:\n  a:\n    eval: {attempts: '{{ vars.n }}', cache: '{{ vars.c }}', on_missing_reward: '{{ vars.m }}', timeouts: {multiplier: '{{ vars.t }}'}}\n  b:\n    gate: {of: a, stop_early: '{{ vars.s }}', threshold: ['{{ vars.rule }}', {min: '{{ vars.bar }}'}]}\n";
    project.write("templated.yaml", templated);
    validate(
        "pipeline",
        yaml_in("pipelines").chain(yaml_in("src/cli/starter")).chain([project.path("templated.yaml")]).collect(),
    )
    .exits(0);
    validate("agent", yaml_in("src/agent/builtin").collect()).exits(0);
    for (good, bad) in [
        ("attempts:", "atempts:"),
        ("'{{ vars.n }}'", "many"),
        ("'{{ vars.m }}'", "zeor"),
        ("version: 1", "version: 2"),
        ("of: a, ", ""),
        ("steps:", "agents: {a: {use: cloud-code}}\nsteps:"),
    ] {
        project.write("bad.yaml", templated.replace(good, bad));
        validate("pipeline", vec![project.path("bad.yaml")]).exits(1).prints("bad.yaml::$");
    }
}

#[test]
fn bash_completes_commands_and_flags() {
    let project = Project::offline();
    project.write("completions", project.call("completions bash").exits(0).stdout);
    let script = ". ./completions; COMP_WORDS=(evalwright run --sha); COMP_CWORD=2; _evalwright evalwright --sha run; echo $COMPREPLY";
    assert_eq!(
        Output::from(project.prepare("bash").args(["-c", script]).output().unwrap()).exits(0).stdout,
        "--shard\n"
    );
}

#[test]
fn doctor_names_what_is_missing_and_shows_no_key() {
    let mut project = Project::new(need!(rig::local()));
    project.cut_docker();
    [("PATH", "/nowhere"), ("OPENAI_API_KEY", "sk-never-shown")]
        .iter()
        .for_each(|(name, value)| project.set_env(name, value));
    let output = project
        .call("doctor")
        .exits(0)
        .prints("missing  docker     no Docker daemon answers")
        .prints("missing  uv         install it with");
    assert!(
        !output.prints("OPENAI_API_KEY").stdout.contains("sk-never-shown") && !project.path(".evalwright").exists()
    );
    assert_eq!(
        project.write("file", "").call("doctor --store file/store --format json").exits(1).json()["ready"],
        false
    );
}

#[test]
fn the_pre_commit_hook_stops_a_bad_pipeline() {
    need!(rig::on_path("pre-commit"));
    let (hooks, mut project) = (Project::offline(), Project::offline());
    hooks.write(".pre-commit-hooks.yaml", include_str!("../../.pre-commit-hooks.yaml")).commit();
    project.set_env(
        "PATH",
        &format!("{}:{}", Path::new(BINARY).parent().unwrap().display(), std::env::var("PATH").unwrap()),
    );
    project.set_env("PRE_COMMIT_HOME", project.cache().to_str().unwrap());
    project.task("a").oracle().commit();
    let check = || {
        Output::from(
            project
                .prepare("pre-commit")
                .arg("try-repo")
                .arg(&hooks.root)
                .args(["evalwright-check-installed", "--all-files"])
                .output()
                .unwrap(),
        )
    };
    check().exits(0).prints("Passed");
    project.replace("evalwright.yaml", "oracle", "oracel");
    check().exits(1).prints("unknown agent `oracel`");
}
