AWSTemplateFormatVersion: "2010-09-09"
Description: Every section of AWS::CloudFormation::Init, with the usual two lines of userdata.

Parameters:
  Image: {Type: "AWS::EC2::Image::Id"}
  Subnets: {Type: "List<AWS::EC2::Subnet::Id>"}
  Profile: {Type: String}
  Role: {Type: String}
  Greeting: {Type: String}

Resources:
  Group:
    Type: AWS::AutoScaling::AutoScalingGroup
    CreationPolicy:
      ResourceSignal: {Timeout: PT10M}
    Properties:
      MinSize: "1"
      MaxSize: "1"
      VPCZoneIdentifier: !Ref Subnets
      LaunchTemplate:
        LaunchTemplateId: !Ref Template
        Version: !GetAtt Template.LatestVersionNumber

  Template:
    Type: AWS::EC2::LaunchTemplate
    Properties:
      LaunchTemplateData:
        ImageId: !Ref Image
        InstanceType: t3.micro
        IamInstanceProfile: {Name: !Ref Profile}
        UserData:
          Fn::Base64: !Sub |
            #!/bin/bash
            /opt/aws/bin/cfn-init -v --stack ${AWS::StackName} --resource Template -c all --region ${AWS::Region}
            /opt/aws/bin/cfn-signal -e $? --stack ${AWS::StackName} --resource Group --region ${AWS::Region}
    Metadata:
      AWS::CloudFormation::Authentication:
        releases: {type: S3, roleName: !Ref Role, buckets: [releases]}
      AWS::CloudFormation::Init:
        configSets:
          all: [prepare, {ConfigSet: update}]
          update: [app, hup]
        prepare:
          commands:
            index: {command: apt-get update}
        app:
          packages:
            apt: {shop: "1.0", base-files: []}
          groups:
            web: {gid: 451}
          users:
            shop: {uid: 452, groups: [web], homeDir: /srv/shop}
            games: {groups: [web]}
          sources:
            /opt/shop: !Sub https://releases.s3.${AWS::Region}.amazonaws.com/shop.tar.gz
          files:
            /etc/shop/greeting:
              content: "{{greeting}}\n"
              context: {greeting: !Ref Greeting}
              owner: shop
              group: web
              mode: 000640
            /usr/local/bin/shop: {content: /opt/shop/serve, mode: 120750}
            /etc/systemd/system/shop@.service:
              content: |
                [Service]
                ExecStart=/usr/local/bin/shop %i
                [Install]
                WantedBy=multi-user.target
            /etc/init.d/till:
              mode: 755
              content: |
                #!/bin/sh
                ### BEGIN INIT INFO
                # Provides: till
                # Default-Start: 2 3 4 5
                # Default-Stop: 0 1 6
                ### END INIT INFO
                case $1 in
                  start) echo till >> /run/starts; touch /run/till ;;
                  stop) rm -f /run/till ;;
                  status) test -e /run/till ;;
                esac
          commands:
            10_who: {command: echo "$(id -un) $(cat /etc/shop/greeting)" > /tmp/who, runas: shop}
            20_once: {command: [touch, /run/once], test: test ! -e /run/once}
          services:
            systemd:
              shop@file: {enabled: true, ensureRunning: true, files: [/etc/shop/greeting]}
              shop@package: {packages: {apt: [shop]}}
              shop@old-package: {packages: {apt: [base-files]}}
              shop@command: {commands: [20_once]}
              shop@source: {sources: [/opt/shop]}
              shop@account: {users: [shop], groups: [web]}
              shop@stopped: {enabled: false, ensureRunning: false, files: [/etc/shop/greeting]}
            sysvinit:
              till: {enabled: true, ensureRunning: true}
        hup:
          files:
            /etc/cfn/cfn-hup.conf:
              content: !Sub |
                # ${Greeting}
                [main]
                stack=${AWS::StackName}
                region=${AWS::Region}
            /etc/cfn/hooks.d/update.conf:
              content: !Sub |
                [update]
                triggers=post.update
                path=Resources.Template.Metadata.AWS::CloudFormation::Init
                action=/opt/aws/bin/cfn-init -s ${AWS::StackName} -r Template -c update --region ${AWS::Region}
                runas=root
          services:
            sysvinit:
              cfn-hup: {enabled: true, ensureRunning: true, files: [/etc/cfn/cfn-hup.conf]}
