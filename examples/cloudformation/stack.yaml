AWSTemplateFormatVersion: "2010-09-09"
Description: A load balancer, and a group whose instances enter service only once bootstrap-agent has succeeded.

Parameters:
  ImageId:
    Type: AWS::EC2::Image::Id
    Description: An AMI with bootstrap-agent installed.
  InstanceType:
    Type: String
    Default: t3.micro
  VpcId:
    Type: AWS::EC2::VPC::Id
  Subnets:
    Type: List<AWS::EC2::Subnet::Id>
    Description: At least two, in different zones. They need a route to AWS's APIs and to the package mirrors.
  Clients:
    Type: String
    Description: The addresses that may reach the balancer, which is internal.
    Default: 10.0.0.0/8
  Size:
    Type: Number
    Default: 2
    MinValue: 1
    MaxValue: 9
  ConfigBucket:
    Type: String
    Description: Holds the config, as STACK_NAME/FINGERPRINT.yaml.
    AllowedPattern: "[a-z0-9.-]+"
  Fingerprint:
    Type: String
    Description: What `bootstrap-agent fingerprint` prints for the config. A new one replaces the instances.
    AllowedPattern: "[a-z0-9:]+"

Resources:
  Role:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: ec2.amazonaws.com}
            Action: sts:AssumeRole
      Policies:
        # Signalling the stack needs no permission: the agent sends the instance's identity.
        - PolicyName: bootstrap-agent
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Sid: ReadTheConfig
                Effect: Allow
                Action: s3:GetObject
                Resource: !Sub arn:${AWS::Partition}:s3:::${ConfigBucket}/${AWS::StackName}/*
              # For userdata that leaves out --stack and --resource.
              - Sid: FindTheStack
                Effect: Allow
                Action: ec2:DescribeTags
                Resource: "*"
              - Sid: FindTheHook
                Effect: Allow
                Action:
                  - autoscaling:DescribeAutoScalingGroups
                  - autoscaling:DescribeAutoScalingInstances
                  - autoscaling:DescribeLifecycleHooks
                Resource: "*"
              - Sid: AskTheBalancer
                Effect: Allow
                Action:
                  - elasticloadbalancing:DescribeTargetGroups
                  - elasticloadbalancing:DescribeTargetHealth
                Resource: "*"
              # By tag: the group waits for this role, so the role cannot refer to the group.
              - Sid: AnswerTheHook
                Effect: Allow
                Action:
                  - autoscaling:CompleteLifecycleAction
                  - autoscaling:RecordLifecycleActionHeartbeat
                  - autoscaling:SetInstanceHealth
                Resource: !Sub arn:${AWS::Partition}:autoscaling:${AWS::Region}:${AWS::AccountId}:autoScalingGroup:*
                Condition:
                  StringEquals:
                    autoscaling:ResourceTag/aws:cloudformation:stack-id: !Ref AWS::StackId

  Profile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      Roles: [!Ref Role]

  BalancerSecurityGroup:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: From the clients to the balancer
      VpcId: !Ref VpcId
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 80, ToPort: 80, CidrIp: !Ref Clients}

  InstanceSecurityGroup:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: From the balancer to the instances
      VpcId: !Ref VpcId
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 8080, ToPort: 8080, SourceSecurityGroupId: !Ref BalancerSecurityGroup}

  Balancer:
    Type: AWS::ElasticLoadBalancingV2::LoadBalancer
    Properties:
      Scheme: internal
      Subnets: !Ref Subnets
      SecurityGroups: [!Ref BalancerSecurityGroup]

  TargetGroup:
    Type: AWS::ElasticLoadBalancingV2::TargetGroup
    Properties:
      VpcId: !Ref VpcId
      Protocol: HTTP
      Port: 8080
      # The stack hears SUCCESS once these checks pass, which must be within the config's deadline.
      HealthCheckPath: /
      HealthCheckIntervalSeconds: 10
      HealthyThresholdCount: 2
      TargetGroupAttributes:
        # Keep this above the time of your longest request. The group waits this long for each instance that it removes.
        - {Key: deregistration_delay.timeout_seconds, Value: "30"}

  Listener:
    Type: AWS::ElasticLoadBalancingV2::Listener
    Properties:
      LoadBalancerArn: !Ref Balancer
      Protocol: HTTP
      Port: 80
      DefaultActions:
        - {Type: forward, TargetGroupArn: !Ref TargetGroup}

  LaunchTemplate:
    Type: AWS::EC2::LaunchTemplate
    Properties:
      LaunchTemplateData:
        ImageId: !Ref ImageId
        InstanceType: !Ref InstanceType
        SecurityGroupIds: [!Ref InstanceSecurityGroup]
        IamInstanceProfile: {Arn: !GetAtt Profile.Arn}
        MetadataOptions:
          HttpTokens: required
        # Each config has a key of its own, so a rollback boots the old one.
        UserData:
          Fn::Base64: !Sub |
            #!/bin/sh
            exec bootstrap-agent run s3://${ConfigBucket}/${AWS::StackName}/${Fingerprint}.yaml \
              --stack ${AWS::StackName} --resource Group

  Group:
    Type: AWS::AutoScaling::AutoScalingGroup
    # Until a listener uses the target group, the balancer does not check its targets.
    DependsOn: Listener
    CreationPolicy:
      ResourceSignal:
        Count: !Ref Size
        # This and PauseTime allow for the instance's start, and for the default deadline of 30 minutes.
        Timeout: PT35M
    UpdatePolicy:
      AutoScalingRollingUpdate:
        MinInstancesInService: !Ref Size
        MaxBatchSize: 1
        WaitOnResourceSignals: true
        PauseTime: PT35M
        SuspendProcesses: [AlarmNotification, AZRebalance, HealthCheck, ReplaceUnhealthy, ScheduledActions]
    Properties:
      MinSize: !Ref Size
      MaxSize: "10" # above Size, to leave a rolling update room
      VPCZoneIdentifier: !Ref Subnets
      TargetGroupARNs: [!Ref TargetGroup]
      LaunchTemplate:
        LaunchTemplateId: !Ref LaunchTemplate
        Version: !GetAtt LaunchTemplate.LatestVersionNumber
      # Here, not as a resource of its own, which would come too late for the first instances.
      LifecycleHookSpecificationList:
        - LifecycleHookName: bootstrap-launch
          LifecycleTransition: autoscaling:EC2_INSTANCE_LAUNCHING
          HeartbeatTimeout: 300
          DefaultResult: ABANDON

Outputs:
  GroupName:
    Value: !Ref Group
  Address:
    Value: !GetAtt Balancer.DNSName
