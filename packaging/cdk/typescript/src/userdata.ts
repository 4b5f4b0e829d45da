import { CfnResource, Fn, Lazy, Stack } from "aws-cdk-lib";
import { AutoScalingGroup, CfnAutoScalingGroup } from "aws-cdk-lib/aws-autoscaling";
import { LaunchTemplate, MultipartBody, MultipartUserData } from "aws-cdk-lib/aws-ec2";
import { Construct } from "constructs";

const SHELL_SCRIPT = /^#! *(\S*\/)?(env +(-S +)?)?(ba|da|k|z)?sh(\s|$)/;
const CALLS_THE_AGENT = /^[^#\n]*bootstrap-agent +run\b/m;
// This child of a launch template says that its userdata has the line.
const MARKER = "BootstrapAgentLine";

export function shellLine(words: string[]): string {
  return words.map(quoted).join(" ");
}

function quoted(word: string): string {
  const isPlain = /^[\w@%+=:,./-]+$/.test(word);
  return isPlain ? word : `'${word.replaceAll("'", `'"'"'`)}'`;
}

/** An instance of another template would not run the agent, so the hook would abandon it. */
export function checkOneLaunchTemplate(resource: CfnAutoScalingGroup): void {
  const mixed = Stack.of(resource).resolve(resource.mixedInstancesPolicy);
  const overrides: { launchTemplateSpecification?: unknown }[] = mixed?.launchTemplate?.overrides ?? [];
  if (overrides.some((override) => override.launchTemplateSpecification)) {
    throw new Error(`${resource.node.path}: Bootstrap takes a group with one launch template: add the agent by hand`);
  }
}

/** Makes the line the first command of the group's userdata, whatever is added to that later. */
export function runFirst(owner: Construct, group: AutoScalingGroup, line: string): void {
  const userData = group.userData;
  const [holder, property] = userDataHolder(group);
  if (holder.node.tryFindChild(MARKER)) {
    throw new Error(`${holder.node.path}: it has a Bootstrap already: give each group its own launch template`);
  }
  new Construct(holder, MARKER);

  if (userData instanceof MultipartUserData) {
    // cloud-init runs scripts in the order of their names.
    const contentType = 'text/x-shellscript; name="00-bootstrap-agent"';
    userData.addPart(MultipartBody.fromRawBody({ contentType, body: `#!/bin/sh\n${line}` }));
    return;
  }

  // UserData can only append, so the rendered script is changed in the resource that holds it.
  const script = Lazy.string({ produce: () => withFirstCommand(userData.render(), line) });
  holder.addPropertyOverride(property, Fn.base64(script));
  owner.node.addValidation({ validate: () => scriptProblems(userData.render()) });
}

/** Makes the line the last command of the group's userdata. */
export function runLast(owner: Construct, group: AutoScalingGroup, line: string): void {
  group.addUserData(line);
  const problem = "userdata that is added after Bootstrap would never run: add it earlier, or make it a step";
  owner.node.addValidation({ validate: () => (group.userData.render().endsWith(line) ? [] : [problem]) });
}

/** Returns the resource that holds the group's userdata, and the path of that property. */
function userDataHolder(group: AutoScalingGroup): [CfnResource, string] {
  const launchConfiguration = group.node.tryFindChild("LaunchConfig");
  if (launchConfiguration) {
    return [launchConfiguration as CfnResource, "UserData"];
  }

  // The group does not show its launch template, so that is found by its id.
  const id = launchTemplateId(group.node.defaultChild as CfnAutoScalingGroup);
  for (const construct of group.node.root.node.findAll()) {
    if (construct instanceof LaunchTemplate && construct.launchTemplateId === id) {
      return [construct.node.defaultChild as CfnResource, "LaunchTemplateData.UserData"];
    }
  }
  throw new Error(`${group.node.path}: its launch template is not in this app: add the agent by hand`);
}

function launchTemplateId(resource: CfnAutoScalingGroup): string | undefined {
  const mixed = resource.mixedInstancesPolicy as CfnAutoScalingGroup.MixedInstancesPolicyProperty | undefined;
  const ofMixed = mixed?.launchTemplate as CfnAutoScalingGroup.LaunchTemplateProperty | undefined;
  const specification = ofMixed?.launchTemplateSpecification ?? resource.launchTemplate;
  return (specification as CfnAutoScalingGroup.LaunchTemplateSpecificationProperty).launchTemplateId;
}

function withFirstCommand(script: string, line: string): string {
  const [firstLine, ...rest] = script.split("\n");
  return [firstLine, line, ...rest].join("\n");
}

function scriptProblems(script: string): string[] {
  if (!SHELL_SCRIPT.test(script)) {
    return ["the userdata does not begin with a shell's #! line: make it a part of an ec2.MultipartUserData"];
  }
  if (CALLS_THE_AGENT.test(script)) {
    return ["the userdata already calls `bootstrap-agent run`: remove that line, as Bootstrap adds its own"];
  }
  return [];
}
