//! The agent and the plugin take and refuse the certificates that kubectl does.

use std::fs;

use openssl::symm::Cipher;
use serde_json::{Value, json};
use sluice_integration::bed::{ControlPlane, Lease};
use sluice_integration::{Bed, eventually, plan, sandbox};

use super::clients::{Kubeconfig, data};
use super::pki::{Draft, Issued, Key, text};

tests![
    serving_certificates_are_judged_as_in_go,
    client_certificates_of_every_kind_are_presented,
    the_name_and_the_systems_authorities_count_as_in_go,
];

const KEYS: [Key; 5] = [
    Key::P384,
    Key::P521,
    Key::Ed25519,
    Key::Rsa(1024),
    Key::Rsa(2048),
];
const STRANGER: &str = "is signed by an unknown authority";
const EXPIRED: &str = "has expired";

/// The API server picks each case's certificate by the name that the client asks for.
#[derive(Default)]
struct Cases(Vec<Case>);

struct Case {
    label: String,
    chain: String,
    key: String,
    trusted: String,
    refusal: Option<&'static str>,
}

impl Cases {
    fn name(index: usize) -> String {
        format!("case-{index}.api.test")
    }

    /// Gives a draft the name of the next case.
    fn named(&self, draft: Draft) -> Draft {
        draft.with(
            "subjectAltName",
            &format!("DNS:{}", Self::name(self.0.len())),
        )
    }

    fn server(&self) -> Draft {
        self.named(Draft::new("server", Key::P256))
    }

    fn take(&mut self, label: &str, chain: &[&Issued], trusted: &str) {
        self.0.push(Case {
            label: label.to_owned(),
            chain: chain.iter().map(|link| link.pem()).collect(),
            key: chain[0].pkcs8(),
            trusted: trusted.to_owned(),
            refusal: None,
        });
    }

    fn refuse(&mut self, label: &str, chain: &[&Issued], trusted: &str, words: &'static str) {
        self.take(label, chain, trusted);
        self.0.last_mut().expect("a case").refusal = Some(words);
    }

    fn add_keys(&mut self) {
        for key in KEYS {
            let root = Draft::authority("root", key).self_signed();
            let own = self.named(Draft::new("server", key)).signed_by(&root);
            self.take(&format!("{key:?}"), &[&own], &root.pem());
        }
    }

    fn add_authorities(&mut self, root: &Issued) {
        let own = self.named(Draft::authority("own", Key::P256)).self_signed();
        self.take("its own authority", &[&own], &own.pem());
        let own = self.server().signed_by(root);
        self.take("itself, not its issuer", &[&own, root], &own.pem());
        let middle = Draft::authority("middle", Key::P256).signed_by(root);
        let own = self.server().signed_by(&middle);
        self.take("an intermediate alone", &[&own], &middle.pem());
        let own = self.server().signed_by(&middle);
        self.take("a chain out of order", &[&own, root, &middle], &root.pem());
        let old = Draft::new("old", Key::P256).sha1().self_signed();
        let own = self.server().signed_by(&old);
        self.take("an authority of version 1, by SHA-1", &[&own], &old.pem());

        let junk = "# words\n-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
        let own = self.server().signed_by(root);
        self.take("junk", &[&own], &format!("{junk}{}", root.pem()));
        let draft = Draft::authority("renewed", Key::P256);
        let renewed = draft.self_signed();
        let expired = draft.days(-9, -1).self_signed();
        let own = self.server().signed_by(&renewed);
        self.take(
            "an expired entry",
            &[&own],
            &(expired.pem() + &renewed.pem()),
        );
        let own = self.server().signed_by(&renewed);
        self.refuse("an expired authority", &[&own], &expired.pem(), EXPIRED);

        let [a, b, c] = [(); 3].map(|()| Draft::authority("kubernetes", Key::P256).self_signed());
        let both = a.pem() + &b.pem();
        for issuer in [&a, &b] {
            let own = self.server().signed_by(issuer);
            self.take("two authorities of one name", &[&own], &both);
        }
        let own = self.server().signed_by(&c);
        self.refuse("a third of that name", &[&own], &both, STRANGER);

        // cfssl makes this when both requests have the same subject.
        let namesake = |cases: &Self| cases.named(Draft::new("kubernetes", Key::P256));
        let own = namesake(self).signed_by(&a);
        self.take("its authority's name", &[&own], &a.pem());
        let own = namesake(self).self_signed();
        self.refuse("only its authority's name", &[&own], &a.pem(), STRANGER);
        let other = Draft::new("kubernetes", Key::P256).with("subjectAltName", "DNS:other.test");
        let own = other.signed_by(&a);
        self.refuse("that, for another", &[&own], &a.pem(), "for other.test");
        let draft = Draft::authority("kubernetes", Key::P256);
        let expired = draft.clone().days(-9, -1).self_signed();
        let own = namesake(self).signed_by(&expired);
        self.refuse("that, expired", &[&own], &expired.pem(), "its certificate");
        let by_serial = self
            .server()
            .with("authorityKeyIdentifier", "issuer:always");
        let own = by_serial.signed_by(&expired);
        self.take(
            "an authority issued again",
            &[&own],
            &draft.self_signed().pem(),
        );
    }

    fn add_usages(&mut self, root: &Issued) {
        let trusted = root.pem();
        for (extension, value) in [
            ("keyUsage", "keyCertSign"),
            ("extendedKeyUsage", "anyExtendedKeyUsage"),
        ] {
            let own = self.server().with(extension, value).signed_by(root);
            self.take(value, &[&own], &trusted);
        }
        let for_clients = self.server().with("extendedKeyUsage", "clientAuth");
        let own = for_clients.signed_by(root);
        self.refuse("a client's", &[&own], &trusted, "not meant for a server");
        let odd = self.server().with("keyUsage", "keyCertSign");
        let own = odd.days(-9, -1).signed_by(root);
        self.refuse("an odd usage, and expired", &[&own], &trusted, EXPIRED);
        let leaf = Draft::new("leaf", Key::P256).with("basicConstraints", "CA:FALSE");
        let leaf = leaf.signed_by(root);
        let own = self.server().signed_by(&leaf);
        self.refuse(
            "signed by a leaf",
            &[&own, &leaf],
            &trusted,
            "its certificate is",
        );
    }

    fn add_faults(&mut self, root: &Issued) {
        let trusted = root.pem();
        let other = Draft::new("server", Key::P256).with("subjectAltName", "DNS:other.test");
        self.refuse(
            "a wrong name",
            &[&other.signed_by(root)],
            &trusted,
            "it is for other.test",
        );
        let own = Draft::new(&Self::name(self.0.len()), Key::P256).signed_by(root);
        self.refuse(
            "a Common Name",
            &[&own],
            &trusted,
            "Common Name does not count",
        );
        let own = self.server().days(-9, -1).signed_by(root);
        self.refuse("expired", &[&own], &trusted, EXPIRED);
        let own = self.server().days(-9, -1).self_signed();
        self.refuse("its own authority, expired", &[&own], &own.pem(), EXPIRED);
        let own = self.server().days(1, 9).signed_by(root);
        self.refuse("early", &[&own], &trusted, "is not valid yet");
        let stranger = Draft::authority("stranger", Key::P256).self_signed();
        let own = self.server().signed_by(&stranger);
        self.refuse("a stranger's", &[&own, &stranger], &trusted, STRANGER);
        let own = self.server().sha1().signed_by(root);
        self.refuse("SHA-1", &[&own], &trusted, "too weak");
    }
}

fn serving_certificates_are_judged_as_in_go() {
    let root = Draft::authority("root", Key::P256).self_signed();
    let mut cases = Cases::default();
    cases.add_keys();
    cases.add_authorities(&root);
    cases.add_usages(&root);
    cases.add_faults(&root);
    let wildcard = Draft::new("server", Key::P256).with("subjectAltName", "DNS:*.api.test");
    cases.take("a wildcard", &[&wildcard.signed_by(&root)], &root.pem());

    let directory = sandbox::directory();
    let mut flags = Vec::new();
    for (index, case) in cases.0.iter().enumerate() {
        let name = Cases::name(index);
        let file = directory.path().join(&name);
        fs::write(&file, format!("{}{}", case.chain, case.key)).expect("write a certificate");
        flags.push(format!("--tls-sni-cert-key={0},{0}:{name}", file.display()));
    }
    let flags: Vec<_> = flags.iter().map(String::as_str).collect();
    let bed = Bed::around(Lease::private(&flags));
    for (index, case) in cases.0.iter().enumerate() {
        let cluster = json!({
            "tls-server-name": Cases::name(index),
            "certificate-authority-data": data(&case.trusted),
        });
        let kubeconfig = Kubeconfig::new(&bed, &cluster, None);
        match case.refusal {
            None => kubeconfig.assert_taken(&bed, &case.label),
            Some(words) => kubeconfig.assert_refused(&bed, &case.label, words),
        }
    }
}

fn user(certificates: &str, key: &str) -> Value {
    json!({"client-certificate-data": data(certificates), "client-key-data": data(key)})
}

fn client_certificates_of_every_kind_are_presented() {
    let root = Draft::authority("root", Key::P521).self_signed();
    let directory = sandbox::directory();
    let file = directory.path().join("clients.crt");
    fs::write(&file, root.pem()).expect("write a certificate");
    let bed = Bed::around(Lease::private(&[&format!(
        "--client-ca-file={}",
        file.display()
    )]));
    let as_user = |user: Value| Kubeconfig::new(&bed, &json!({}), Some(&user));

    for key in KEYS {
        let own = Draft::new("version-1", key).signed_by(&root);
        for form in [own.pkcs8(), own.traditional_key()] {
            as_user(user(&own.pem(), &form)).assert_taken(&bed, &format!("{key:?}"));
        }
    }
    let middle = Draft::authority("middle", Key::P256).signed_by(&root);
    let own = Draft::new("client", Key::P256).signed_by(&middle);
    let chain = own.pem() + &middle.pem();
    // `openssl ecparam -genkey` writes these first.
    let curve = "-----BEGIN EC PARAMETERS-----\nBggqhkjOPQMBBw==\n-----END EC PARAMETERS-----\n";
    let all = format!("{curve}{chain}{}", own.traditional_key());
    as_user(user(&all, &all)).assert_taken(&bed, "a chain and its key in one file");

    let printed = json!({
        "apiVersion": "client.authentication.k8s.io/v1",
        "kind": "ExecCredential",
        "status": {"clientCertificateData": chain, "clientKeyData": own.pkcs8()},
    });
    let output = directory.path().join("credential");
    fs::write(&output, printed.to_string()).expect("write a credential");
    let exec = json!({
        "apiVersion": printed["apiVersion"],
        "command": "cat",
        "args": [output],
        "interactiveMode": "Never",
    });
    as_user(json!({"exec": exec})).assert_taken(&bed, "from a credential plugin");

    let cipher = Cipher::aes_128_cbc();
    let locked = text(own.key.private_key_to_pem_pkcs8_passphrase(cipher, b"hush"));
    for (key, words) in [
        (root.pkcs8(), "does not belong"),
        (locked, "is encrypted"),
        ("hush".to_owned(), "not valid PEM"),
    ] {
        as_user(user(&chain, &key)).assert_refused(&bed, words, words);
    }

    // The first connection's user is no one, so only a new connection can help.
    let expired = Draft::new("client", Key::P256)
        .days(-9, -1)
        .signed_by(&root);
    let kubeconfig = as_user(user(&expired.pem(), &expired.pkcs8()));
    let agent = bed.spawn_proxy(&bed.a, &kubeconfig.launch());
    eventually("a 401", || agent.log().contains("401"));
    let renewed = as_user(user(&chain, &own.pkcs8()));
    fs::rename(renewed.path(), kubeconfig.path()).expect("replace the kubeconfig");
    bed.sync();
}

fn the_name_and_the_systems_authorities_count_as_in_go() {
    let bed = Bed::without_proxies();
    let with = |cluster: Value| Kubeconfig::new(&bed, &cluster, None);
    let over_ipv6 = format!("https://[{}]:{}", plan::API_SERVER.v6, ControlPlane::PORT);
    with(json!({"server": over_ipv6})).assert_taken(&bed, "an IPv6 address");
    for name in ["127.0.0.1", "Control-Plane.test."] {
        with(json!({"tls-server-name": name})).assert_taken(&bed, name);
    }
    let wrong = with(json!({"tls-server-name": "192.0.2.1"}));
    wrong.assert_refused(&bed, "a wrong address", "is not valid for 192.0.2.1");

    let file = bed.control.certificate().display().to_string();
    let bare = || with(json!({"certificate-authority-data": null}));
    bare().assert_refused(&bed, "not among the system's", STRANGER);
    let of_system = bare().variable("SSL_CERT_FILE", &file);
    of_system.assert_taken(&bed, "among the system's");
    let other = data(&Draft::authority("other", Key::P256).self_signed().pem());
    let given = with(json!({"certificate-authority-data": other}));
    let given = given.variable("SSL_CERT_FILE", &file);
    given.assert_refused(&bed, "the system's, beside a given one", STRANGER);
    let unchecked = json!({"certificate-authority-data": null, "insecure-skip-tls-verify": true});
    with(unchecked).assert_taken(&bed, "no verification");
}
