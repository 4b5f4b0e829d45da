// Synthesises each case in the file that is named, into out/NAME, or writes its error there. synthesise.py does the same.

import * as fs from "node:fs";
import { App, Duration, Stack } from "aws-cdk-lib";
import * as autoscaling from "aws-cdk-lib/aws-autoscaling";
import * as ec2 from "aws-cdk-lib/aws-ec2";
import * as iam from "aws-cdk-lib/aws-iam";
import { Bootstrap } from "bootstrap-agent-cdk";

const ENV = { account: "123456789012", region: "us-east-1" };

function userData(given: any): ec2.UserData {
  if (given.script) {
    return ec2.UserData.custom(given.script);
  }
  if (given.multipart) {
    const multipart = new ec2.MultipartUserData();
    multipart.addUserDataPart(ec2.UserData.forLinux(), undefined, true);
    return multipart;
  }
  return ec2.UserData.forLinux();
}

function launchProps(stack: Stack, given: any): Partial<autoscaling.AutoScalingGroupProps> {
  const instance = {
    machineImage: ec2.MachineImage.genericLinux({ "us-east-1": "ami-0123456789abcdef0" }),
    instanceType: new ec2.InstanceType("t3.micro"),
    role: new iam.Role(stack, "Role", { assumedBy: new iam.ServicePrincipal("ec2.amazonaws.com") }),
    userData: userData(given),
  };
  if (!given.template) {
    return { ...instance, spotPrice: given.spot_price };
  }
  const launchTemplate = new ec2.LaunchTemplate(stack, "Template", instance);
  if (given.template === "own") {
    return { launchTemplate };
  }
  const other = given.template === "two" ? new ec2.LaunchTemplate(stack, "Other") : undefined;
  const launchTemplateOverrides = [{ instanceType: instance.instanceType, launchTemplate: other }];
  return { mixedInstancesPolicy: { launchTemplate, launchTemplateOverrides } };
}

function updatePolicy(given: any): autoscaling.UpdatePolicy | undefined {
  if (given.update === "rolling") {
    return autoscaling.UpdatePolicy.rollingUpdate({ minInstancesInService: given.kept });
  }
  return given.update === "replacing" ? autoscaling.UpdatePolicy.replacingUpdate() : undefined;
}

function build(app: App, given: any): void {
  const stack = new Stack(app, "web", { env: ENV, stackName: given.stack_name });
  const group = new autoscaling.AutoScalingGroup(stack, "Group", {
    vpc: ec2.Vpc.fromVpcAttributes(stack, "Vpc", {
      vpcId: "vpc-0123456789abcdef0",
      privateSubnetIds: ["subnet-0123456789abcdef0"],
      availabilityZones: ["unused"],
    }),
    minCapacity: given.min ?? 2,
    maxCapacity: given.max ?? 4,
    updatePolicy: updatePolicy(given),
    signals: given.signals ? autoscaling.Signals.waitForCount(given.signals) : undefined,
    ...launchProps(stack, given),
  });
  for (const id of given.twice ? ["Bootstrap", "Again"] : ["Bootstrap"]) {
    new Bootstrap(stack, id, {
      group,
      stage: given.stage ?? "hook",
      evidence: given.evidence,
      flags: given.flags,
      timeout: given.minutes ? Duration.minutes(given.minutes) : undefined,
      config: given.config,
    });
  }
  group.addUserData(...(given.later ?? []));
}

const cases: Record<string, any> = JSON.parse(fs.readFileSync(process.argv[2], "utf8"));
for (const [name, given] of Object.entries(cases)) {
  const app = new App({ outdir: `out/${name}`, analyticsReporting: false, context: given.context });
  fs.mkdirSync(app.outdir, { recursive: true });
  try {
    if (given.module) {
      new (require(`./${given.module}`).Web)(app, "web");
    } else {
      build(app, given);
    }
    app.synth();
  } catch (error) {
    fs.writeFileSync(`out/${name}/error`, String(error));
  }
}
