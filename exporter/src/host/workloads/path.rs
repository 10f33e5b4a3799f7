//! What a cgroup's path says by itself: its unit, its pod's UID and its containers' IDs.

use super::runtime::Runtime;

/// A container that a path mentions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ContainerRef<'a> {
    /// 64 hexadecimal digits.
    pub id: &'a str,
    /// Known only if the path has the runtime's prefix, which the cgroupfs driver omits.
    pub runtime: Option<Runtime>,
}

/// A parsed cgroup path.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct CgroupPath<'a> {
    /// The innermost systemd service or scope, unless a container or pod holds the cgroup.
    pub unit: Option<&'a str>,
    /// The pod's UID, spelled as Kubernetes does.
    pub pod_uid: Option<String>,
    /// Outermost first. There are several when a container, such as a kind node, runs others.
    pub containers: Vec<ContainerRef<'a>>,
    /// The user whose slice holds the cgroup, as it does for rootless containers.
    pub user: Option<u32>,
}

impl<'a> CgroupPath<'a> {
    /// Parses a path of either cgroup driver. Any text is accepted.
    pub fn parse(path: &'a str) -> Self {
        let mut parsed = Self::default();
        // containerd writes `SLICE:cri-containerd:ID` when its driver differs from the kubelet's.
        for name in path.split(['/', ':']) {
            if let Some(container) = container(name) {
                parsed.containers.push(container);
            } else if let Some(uid) = pod_uid(name) {
                parsed.pod_uid = Some(uid);
            } else if let Some(user) = user(name) {
                parsed.user = Some(user);
            } else if name.ends_with(".service") || name.ends_with(".scope") {
                parsed.unit = Some(name);
            }
        }
        if parsed.pod_uid.is_some() || !parsed.containers.is_empty() {
            parsed.unit = None;
        }
        parsed
    }
}

fn container(name: &str) -> Option<ContainerRef<'_>> {
    let name = name.strip_suffix(".scope").unwrap_or(name);
    let (prefix, id) = name.rsplit_once('-').unwrap_or(("", name));
    let runtime = match prefix {
        "" => None,
        "cri-containerd" | "nerdctl" => Some(Runtime::Containerd),
        "crio" => Some(Runtime::CriO),
        "docker" => Some(Runtime::Docker),
        "libpod" | "libpod-payload" => Some(Runtime::Podman),
        // Such as `crio-conmon`: the container's monitor, which runs outside it.
        _ => return None,
    };
    (id.len() == 64 && is_hex(id)).then_some(ContainerRef { id, runtime })
}

/// `podUID`, or `kubepods-QOS-podUID.slice` with underscores for the UID's dashes.
fn pod_uid(name: &str) -> Option<String> {
    let uid = match name.strip_suffix(".slice") {
        Some(slice) => slice.rsplit_once("-pod")?.1,
        None => name.strip_prefix("pod")?,
    };
    // A static pod's UID is a hash without dashes.
    let digits = uid.replace(['-', '_'], "");
    (digits.len() == 32 && is_hex(&digits)).then(|| uid.replace('_', "-"))
}

fn user(name: &str) -> Option<u32> {
    name.strip_prefix("user-")?.strip_suffix(".slice")?.parse().ok()
}

fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const UID: &str = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{32}";
    const ID: &str = "[0-9a-f]{64}";

    /// The ways in which a kubelet and its runtime spell a container's cgroup.
    fn spellings(qos: &str, uid: &str, id: &str) -> Vec<String> {
        let escaped = uid.replace('-', "_");
        let class = format!("kubepods-{qos}").trim_end_matches('-').to_owned();
        let slice = format!("{class}-pod{escaped}.slice");
        vec![
            format!("/kubepods/{qos}/pod{uid}/{id}"),
            format!("/kubepods/{qos}/pod{uid}/crio-{id}"),
            format!("/kubepods.slice/{class}.slice/{slice}/cri-containerd-{id}.scope"),
            format!("/kubepods.slice/{class}.slice/{slice}/crio-{id}.scope/container"),
            format!("/kubepods.slice/{class}.slice/{slice}/docker-{id}.scope"),
            format!("/kubelet.slice/kubelet-{slice}/cri-containerd-{id}.scope"),
            format!("/system.slice/containerd.service/{slice}:cri-containerd:{id}"),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_spelling_gives_the_pod_and_the_container(
            qos in "(burstable|besteffort)?",
            uid in UID,
            id in ID,
            inside in "(/[a-z]{1,8}(\\.service|\\.slice)?){0,3}",
        ) {
            for spelling in spellings(&qos, &uid, &id) {
                let path = spelling + &inside;
                let parsed = CgroupPath::parse(&path);
                let ids: Vec<_> = parsed.containers.iter().map(|container| container.id).collect();
                prop_assert_eq!(ids, [&id], "{}", &path);
                prop_assert_eq!(parsed.pod_uid.as_ref(), Some(&uid), "{}", &path);
                prop_assert_eq!(parsed.unit, None);
            }
        }

        #[test]
        fn an_id_of_the_wrong_length_is_no_container(id in "[0-9a-f]{0,63}|[0-9a-f]{65,80}") {
            let path = format!("/docker/{id}/docker-{id}.scope");
            prop_assert!(CgroupPath::parse(&path).containers.is_empty());
        }

        #[test]
        fn any_text_parses_to_ids_that_are_safe_in_a_file_name(
            path in "(\\PC{0,4}|/|:|-|pod|-pod|\\.slice|\\.scope|crio-|\\.\\.|[0-9a-f]{32}){0,12}",
        ) {
            for container in CgroupPath::parse(&path).containers {
                prop_assert!(container.id.chars().all(|c| c.is_ascii_alphanumeric()));
            }
        }
    }

    #[test]
    fn the_unit_is_the_innermost_service_or_scope() {
        let unit = |path| CgroupPath::parse(path).unit;
        assert_eq!(unit("/system.slice/nginx.service/workers"), Some("nginx.service"));
        assert_eq!(unit("/init.scope"), Some("init.scope"));
        assert_eq!(
            unit("/user.slice/user-1000.slice/user@1000.service/app.slice/dbus.service"),
            Some("dbus.service")
        );
        assert_eq!(unit("/system.slice"), None);
    }

    #[test]
    fn a_containers_monitor_is_not_the_container() {
        for monitor in ["crio-conmon", "libpod-conmon"] {
            let path = format!("/machine.slice/{monitor}-{}.scope", "a".repeat(64));
            assert_eq!(CgroupPath::parse(&path).containers, []);
        }
    }
}
